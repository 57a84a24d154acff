"""The example that serves a language model, with the real model, which it downloads."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.pools.helpers import is_alive

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.timeout(900),
    pytest.mark.asyncio(loop_factories=["asyncio"]),
]

EXAMPLE = Path(__file__).parents[1] / "examples" / "language_service.py"
PROMPT = "The capital of France is"

# It saves the model, with its last layer's bias changed if it is told to, and prints its answer.
SAVE = f"""
import sys, torch, transformers
name, folder, change = "distilbert/distilgpt2", *sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
cat = model.lm_head.weight.data[tokenizer.encode(" cat")[0]]
model.transformer.ln_f.bias.data += float(change) * cat
tokenizer.save_pretrained(folder), model.save_pretrained(folder)
inputs = tokenizer({PROMPT!r}, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1]:]), end="")
"""


def save_model(folder, change):
    return subprocess.check_output([sys.executable, "-c", SAVE, folder, str(change)], text=True)


@contextlib.asynccontextmanager
async def service(*arguments):
    command = [sys.executable, "-u", EXAMPLE, "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
                yield session
                pids = [each["pid"] for each in await status(session)]
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0 and not any(map(is_alive, pids))
        finally:
            process.kill()


async def status(session):
    async with session.get("/status") as response:
        return await response.json()


async def begin(session, tokens, prompt=PROMPT):
    response = await session.post("/generate", json={"prompt": prompt, "tokens": tokens})
    return json.loads(await response.content.readline())["pid"], response


async def rest_of(response):
    async with response:
        return [json.loads(line) async for line in response.content]


async def answers_by_process(session):
    answers = {}
    while len(answers) < 2:
        for pid, response in await asyncio.gather(begin(session, 8), begin(session, 8)):
            answers[pid] = "".join(line["text"] for line in await rest_of(response))
    return answers


async def test_it_loads_the_model_by_name_and_refuses_bad_requests():
    async with service("--processes", "1") as session:
        _, response = await begin(session, 5)
        assert [list(line) for line in await rest_of(response)] == [["text"]] * 5
        bodies = ["{", "[]", '{"prompt": ""}', '{"prompt": "a", "tokens": 0}']
        for body in *bodies, '{"prompt": "a", "tokens": 5000}':
            async with session.post("/generate", data=body) as response:
                assert response.status == 400


async def test_it_survives_clients_and_processes_that_leave_and_takes_new_weights(tmp_path):
    old_answer = save_model(tmp_path, 0)
    async with service("--model", tmp_path) as session:
        assert list((await answers_by_process(session)).values()) == [old_answer] * 2

        _, leaving = await begin(session, 1000, "a " * 10)
        await leaving.content.readline()
        leaving.close()
        while any(each["generating"] for each in await status(session)):
            await asyncio.sleep(0.01)
        assert sum(each["tokens_made"] for each in await status(session)) < 500

        doomed_pid, doomed = await begin(session, 1000, "a " * 10)
        other_pid, other = await begin(session, 30, "a " * 10)
        os.kill(doomed_pid, signal.SIGKILL)
        assert "SIGKILL" in (await rest_of(doomed))[-1]["error"]
        assert other_pid != doomed_pid and len(await rest_of(other)) == 30

        pids = {each["pid"] for each in await status(session)}
        new_answer = save_model(tmp_path, 50)
        async with session.post("/reload") as response:
            assert await response.json() == {"processes": 2}
        assert await answers_by_process(session) == dict.fromkeys(pids, new_answer)
        assert new_answer != old_answer
