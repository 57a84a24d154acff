import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*arguments):
    command = [sys.executable, "-m", "aiocomm", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_hello_greets_the_next_rank_and_sums():
    done = run("-n", 3, EXAMPLES / "hello.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert set(done.stdout.splitlines()) == {
        *(f"[{rank}] hello from rank {(rank - 1) % 3}" for rank in range(3)),
        *(f"[{rank}] [3 3 3]" for rank in range(3)),
    }


def test_kmeans_agrees_with_numpy_over_shared_memory():
    done = run("-n", 4, EXAMPLES / "kmeans.py", "--points", 10_001)
    assert (done.returncode, done.stderr) == (0, "")
    first, *_, last = done.stdout.splitlines()
    assert first == "[0] k-means of 10,001 points on 4 ranks, over shm"
    assert last.startswith("[0] OK")


def test_training_finishes_without_the_killed_rank():
    done = run("-n", 4, "--keep-going", EXAMPLES / "survive_a_lost_rank.py")
    assert (done.returncode, done.stderr) == (137, "aiocomm: rank 0 was killed by SIGKILL\n")
    assert "step 100, 3 ranks" in done.stdout
    errors = dict(re.findall(r"\[(\d)\] finished 100 steps.* within (\S+)", done.stdout))
    assert sorted(errors) == ["1", "2", "3"]
    [error] = set(errors.values())
    assert float(error) < 0.01


def test_training_that_heals_ends_with_the_weights_of_an_undisturbed_run():
    healed = run("-n", 3, "--max-restarts", 3, EXAMPLES / "elastic.py")
    calm = run("-n", 3, EXAMPLES / "elastic.py", "--undisturbed")
    assert (healed.returncode, calm.returncode) == (0, 0)
    assert healed.stderr.count("was killed by SIGKILL; replacing it") == 3
    endings = re.findall(r"(\S+)% of the held-out .* (\w+)$", healed.stdout + calm.stdout, re.M)
    [(accuracy, _)] = set(endings)
    assert len(endings) == 6 and float(accuracy) > 90
