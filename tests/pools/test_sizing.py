import math
import os

import pytest

import aiocomm
from aiocomm._system.linux.cpu_quota import quota_in_cores
from aiocomm.pools import sizing
from tests.pools.helpers import run_script

V2 = "cgroup2 cgroup2 rw"
V1 = "cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("group", "root", "kind", "files", "cores"),
    [
        ("0::/", "/", V2, {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b", "/", V2, {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 0.5),
        ("0::/a", "/", V2, {"b/cpu.max": "50000 100000"}, math.inf),
        ("0::/docker/1", "/docker/1", V2, {"cpu.max": "300000 100000"}, 3),
        (
            "3:cpu,cpuacct:/a",
            "/",
            V1,
            {"a/cpu.cfs_quota_us": "200", "a/cpu.cfs_period_us": "100"},
            2,
        ),
        ("3:cpu:/", "/", V1, {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "1"}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_of_the_groups(tmp_path, group, root, kind, files, cores):
    mount = tmp_path / "groups"
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(text)
    (tmp_path / "cgroup").write_text(f"4:memory:/other\n{group}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:2 {root} {mount} rw shared:1 - {kind}\n"
    )
    assert quota_in_cores(tmp_path) == cores


def test_the_default_size_keeps_to_the_quota(monkeypatch):
    monkeypatch.setattr(sizing, "quota_in_cores", lambda: 0.5)
    assert aiocomm.Executor()._max_workers == 1


def test_the_default_size_keeps_to_the_affinity(tmp_path):
    script = """
        import asyncio, os
        import aiocomm

        async def main():
            async with aiocomm.Pool() as pool:
                print(len(pool.pids))

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        asyncio.run(main())
    """
    assert run_script(tmp_path, script) == "1\n"


def test_the_processes_share_the_cores_unless_the_user_says_otherwise(monkeypatch):
    def blas_threads():
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(sizing, "available_cores", lambda: 2)
    with aiocomm.Executor(2) as executor:
        assert executor.submit(blas_threads).result() == {1}
    monkeypatch.setattr(sizing, "available_cores", lambda: 16)
    assert set(sizing.thread_limits(5).values()) == {"3"}
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    limits = sizing.thread_limits(5)
    assert "OMP_NUM_THREADS" not in limits and set(limits.values()) == {"7"}
