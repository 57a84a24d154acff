"""The engine's lock-free headers under stress. `make sanitize` runs this; `make test` does not."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ENGINE = HERE.parents[2] / "aiocomm" / "_engine"
HEADERS = {"ring": ENGINE / "links/ring.h", "segment": ENGINE / "collectives/segment.h"}

CHECKERS = {
    # GCC warns that it ignores fences, which is what the other checker is for.
    "thread sanitizer": ["-fsanitize=thread", "-Wno-tsan"],
    "store buffers": ["-DSTORE_BUFFERS"],
}
WEAKENINGS = [
    ("memory_order_release", "thread sanitizer", "data race"),
    ("memory_order_acquire", "thread sanitizer", "data race"),
    ("memory_order_seq_cst", "store buffers", "lost wake-up"),
]

every_header = pytest.mark.parametrize("name", HEADERS)


def stress(name, checker, folder):
    """Run `name`.c. A header in `folder` stands in for the engine's."""
    compiler = [os.environ.get("CC", "gcc"), "-O2", "-g", "-Wall", "-pthread", *CHECKERS[checker]]
    sources = [f"-I{folder}", f"-I{HEADERS[name].parent}", HERE / f"{name}.c"]
    subprocess.run([*compiler, *sources, "-o", folder / name], check=True)
    return subprocess.run(
        # ThreadSanitizer cannot start where addresses are as random as recent kernels make them.
        ["setarch", "--addr-no-randomize", folder / name],
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
        timeout=100,
    )


@every_header
@pytest.mark.parametrize("checker", CHECKERS)
def test_no_race_wrong_byte_or_lost_wake_up(name, checker, tmp_path):
    result = stress(name, checker, tmp_path)
    assert result.returncode == 0, result.stderr


@every_header
@pytest.mark.parametrize(("ordering", "checker", "complaint"), WEAKENINGS)
def test_a_weakened_ordering_is_caught(name, ordering, checker, complaint, tmp_path):
    header = HEADERS[name].read_text()
    (tmp_path / f"{name}.h").write_text(header.replace(ordering, "memory_order_relaxed"))
    assert complaint in stress(name, checker, tmp_path).stderr


def test_a_weakened_count_in_the_tree_is_caught(tmp_path):
    header = HEADERS["segment"].read_text()
    (tmp_path / "segment.h").write_text(header.replace("_acq_rel", "_relaxed"))
    assert "data race" in stress("segment", "thread sanitizer", tmp_path).stderr
