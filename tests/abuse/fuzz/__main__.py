"""Fuzz the parsers with atheris. `make fuzz` runs this twice.

With the normal engine, the coverage of Python code guides it. With the instrumented one that of the
engine does, since the sanitizer's runtime takes the hooks that atheris needs.
"""

import asyncio
import ctypes
import logging
import subprocess
import sys
from pathlib import Path

import atheris
import click

with atheris.instrument_imports(include=["aiocomm"]):
    import aiocomm
    from tests.abuse.fuzz.targets import SEEDS, TARGETS

FOLDER = Path("build/fuzz")
ENGINE = ctypes.CDLL(aiocomm._fast.__file__)
IS_INSTRUMENTED = hasattr(ENGINE, "aio_edges")


@click.command()
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--runs", default=5000, help="Inputs for each target.")
@click.option("--seed", default=1)
@click.option("--replay", type=click.Path(exists=True), help="The full path of an input.")
def fuzz(targets, runs, seed, replay):
    """An input that crashes, hangs or logs an error is saved, and its path printed."""
    if len(targets) == 1:
        run(*targets, [f"-runs={runs}", f"-seed={seed}"], replay)
    for name in targets or (("arrays", "frames") if IS_INSTRUMENTED else TARGETS):
        # Each in a process of its own, which libFuzzer ends.
        command = [sys.executable, "-m", __package__, name, f"--runs={runs}", f"--seed={seed}"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise click.ClickException(f"{name}:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
        print(name, *(line for line in result.stderr.splitlines() if "DONE" in line), flush=True)


class Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.texts = []

    def emit(self, record):
        self.texts.append(self.format(record))


def count_engine_branches():
    from atheris import core_with_libfuzzer

    edges = (ctypes.c_ubyte * (1 << 16)).in_dll(ENGINE, "aio_edges")
    fuzzer = ctypes.CDLL(core_with_libfuzzer.__file__)
    fuzzer["__sanitizer_cov_8bit_counters_init"](edges, ctypes.byref(edges, len(edges)))
    # libFuzzer wants an address and flags for each counter, if only to print them.
    count_engine_branches.table = table = (ctypes.c_char * (16 * len(edges)))()
    fuzzer["__sanitizer_cov_pcs_init"](table, ctypes.byref(table, len(table)))


def run(name, flags, replay):
    corpus = FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[name]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    logging.getLogger().addHandler(complaints := Complaints())
    sys.unraisablehook = lambda found: complaints.texts.append(repr(found.exc_value))
    loop, target = asyncio.new_event_loop(), TARGETS[name]()
    feed = loop.run_until_complete(target.__aenter__())

    def test_one(data):
        loop.run_until_complete(asyncio.wait_for(feed(data), 20))
        assert not complaints.texts, complaints.texts

    flags += ["-max_len=2048", "-rss_limit_mb=4096", f"-artifact_prefix={corpus.resolve()}-"]
    atheris.Setup([sys.argv[0], *flags, replay or str(corpus)], test_one)
    if IS_INSTRUMENTED:
        count_engine_branches()
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz()
