"""A few real steps in the libraries that people train with. Only the backend's name changes."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

COMMON = """
import os, sys
import torch
import aiocomm.torch

backend, saved = sys.argv[1:]
torch.manual_seed(0)
rows = torch.randint(50, (48, 8))

def save(model, *others):
    assert torch.distributed.get_backend() == backend
    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    torch.cat([weights, torch.tensor(others)]).numpy().tofile(saved + os.environ["RANK"])
"""

PROGRAMS = {
    "lightning": """
import lightning
from lightning.pytorch.strategies import DDPStrategy

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        self.log("count", (batch > 25).sum(), sync_dist=True)
        loss = self.layer(batch / 50).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

strategy = DDPStrategy(process_group_backend=backend)
settings = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "logger": False}
trainer = lightning.Trainer(strategy=strategy, **settings)
trainer.fit(model := Model(), torch.utils.data.DataLoader(rows, 4))
save(model, *map(float, trainer.callback_metrics.values()))
""",
    "accelerate": """
import accelerate

torch.distributed.init_process_group(backend)
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(8, 1)
parts = model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(rows, 5)
model, optimizer, batches = accelerator.prepare(*parts)
assert accelerator.num_processes == 2
seen = 0
for batch in batches:
    with accelerator.accumulate(model):
        accelerator.backward(loss := model(batch / 50).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    seen += len(accelerator.gather_for_metrics(batch))
save(model, seen, accelerator.reduce(loss.detach(), "mean").item())
""",
    "trainer": """
import transformers

torch.distributed.init_process_group(backend)
settings = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
data = [{"input_ids": row, "labels": row} for row in rows]
arguments = transformers.TrainingArguments(
    "output", use_cpu=True, max_steps=4, per_device_train_batch_size=4, report_to=[], save_steps=2
)
assert arguments.world_size == 2
model = transformers.GPT2LMHeadModel(settings)
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train()
save(trainer.model, trainer.evaluate(data)["eval_loss"])
""",
}


def weights_after(program, backend, folder):
    folder.mkdir()
    (folder / "train.py").write_text(COMMON + program)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, *torchrun, "--master-addr=127.0.0.1", "train.py", backend, "weights"],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [np.fromfile(folder / f"weights{rank}", np.float32) for rank in range(2)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_weights_are_those_that_gloo_gives(name, tmp_path):
    ours, theirs = (
        weights_after(PROGRAMS[name], backend, tmp_path / backend)
        for backend in ("aiocomm", "gloo")
    )
    assert np.array_equal(ours, theirs) and np.array_equal(*ours)
