"""DistributedDataParallel on aiocomm: a classifier for scikit-learn's handwritten digits.

Run with `torchrun --standalone --nproc-per-node=2 examples/ddp.py`. The data is the Optical
Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import aiocomm.torch  # noqa: F401  (registers the backend)

HELD_OUT = 300


def main() -> None:
    dist.init_process_group("aiocomm")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    order = torch.randperm(len(digits))
    held_out, mine = order[:HELD_OUT], order[HELD_OUT + rank :: size]

    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels[mine]), digits[mine]).backward()
        optimizer.step()

    if rank == 0:
        right = network(pixels[held_out]).argmax(1) == digits[held_out]
        print(f"{size} ranks reached an accuracy of {right.float().mean():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
