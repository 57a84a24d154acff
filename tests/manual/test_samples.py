"""The manual's samples and the notebooks run, and the tutorial prints what it shows."""

import ast
import asyncio
import contextlib
import inspect
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import CONFORMANCE_CHECKS
from tests.manual.pages import PAGES, PYTHON_SAMPLES, ROOT, blocks, files
from tests.manual.surroundings import SURROUNDINGS

SCRIPTS = [
    name for name, code in PYTHON_SAMPLES.items() if re.search("asyncio.run|__main__|torch", code)
]
FRAGMENTS = [name for name in PYTHON_SAMPLES if name not in SCRIPTS]
TRANSCRIPTS = {
    f"{name}-{number}": (page, transcript)
    for name, page in PAGES.items()
    for number, transcript in enumerate(blocks(page, "console"), 1)
}
COMMANDS = {"python": [sys.executable], "aiocomm": [sys.executable, "-m", "aiocomm"]}


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_a_transcript_shows_what_its_commands_print(name, tmp_path):
    page, transcript = TRANSCRIPTS[name]
    lines = transcript.splitlines()
    commands = [shlex.split(line.strip("$ &")) for line in lines if line.startswith("$ ")]
    expected = [line for line in lines if not line.startswith("$ ")]
    port = str(free_port())
    for file_name, code in files(page).items():
        (tmp_path / file_name).write_text(code.replace("7000", port))

    printed = run_together([[*COMMANDS[first], *rest] for first, *rest in commands], tmp_path)

    if any(program == "aiocomm" for program, *_ in commands):  # Ranks print in any order.
        printed, expected = sorted(printed), sorted(expected)
    assert printed == expected


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_together(commands, folder):
    """The lines that the commands print. Each must succeed. Stderr counts too."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, **pipes)))
            stack.callback(processes[-1].kill)
        printed = []
        for process in reversed(processes):  # A server ends only if its client has worked.
            output, errors = process.communicate(timeout=100)
            assert process.returncode == 0, errors
            printed += (errors + output).splitlines()
        return printed


def test_every_file_of_the_tutorial_is_run():
    for page in PAGES.values():
        transcripts = "".join(blocks(page, "console"))
        assert [name for name in files(page) if name not in transcripts] == []


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.sampled("index", "tutorial", "reference")
def test_a_script_runs(name, tmp_path):
    code = PYTHON_SAMPLES[name]
    alone = f'"aiocomm", "file://{tmp_path}/store", rank=0, world_size=1)'
    script = tmp_path / "sample.py"
    script.write_text(code.replace('group("aiocomm")', f"group({alone}"))
    launcher = ["-m", "aiocomm", "run", "-n", "2"] if "aiocomm.init" in code else []
    subprocess.run([sys.executable, *launcher, script], check=True, cwd=tmp_path, timeout=100)


@pytest.mark.asyncio(loop_factories=["asyncio"])
@pytest.mark.parametrize("name", FRAGMENTS)
async def test_a_fragment_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with contextlib.AsyncExitStack() as stack:
        surround = SURROUNDINGS.get(name.rpartition("-")[0])
        names, replacements = await surround(stack.enter_async_context) if surround else ({}, {})
        names |= {"aiocomm": aiocomm, "np": np, "__name__": "__main__"}
        text = PYTHON_SAMPLES[name]
        for old, new in replacements.items():
            text = text.replace(old, new)
        code = compile(text, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, names)
        elif "ep" in code.co_names:
            eval(code, names)
        else:
            await asyncio.to_thread(eval, code, names)
    for test in [value for key, value in names.items() if key.startswith("test_")]:
        await test(*CONFORMANCE_CHECKS[: len(inspect.signature(test).parameters)])
    for check in CONFORMANCE_CHECKS if "class Packets" in text else ():
        await check(names["Packets"]())


@pytest.mark.parametrize("name", ["tour", "collectives", "federated"])
@pytest.mark.sampled("tour")
def test_a_notebook_runs_and_plots(name, tmp_path):
    notebook, result = ROOT / f"examples/notebooks/{name}.ipynb", tmp_path / "executed.ipynb"
    run = [Path(sys.executable).with_name("jupyter-execute"), f"--output={result}", notebook]
    subprocess.run(run, check=True, timeout=100)
    assert '"image/png"' in result.read_text() and '"stderr"' not in result.read_text()
