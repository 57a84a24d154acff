import http.client
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
IMAGE = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), "u1")
GRAY = (IMAGE @ np.array([77, 150, 29]) >> 8).astype("u1").tobytes()


def ask(address, path, body=None):
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("GET" if body is None else "POST", path, body)
    return connection


def answer(connection):
    try:
        with connection.getresponse() as response:
            return response.status, response.read()
    finally:
        connection.close()


def two_workers(address, other_than=None):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        workers = json.loads(answer(ask(address, "/workers"))[1])
        if len(workers) == 2 and other_than not in workers:
            return workers
        time.sleep(0.01)
    raise TimeoutError("the pool did not fill")


def test_the_service_loses_no_request_that_a_killed_worker_had_not_begun():
    pytest.importorskip("aiohttp")
    command = [sys.executable, ROOT / "examples/image_service.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = service.stdout.readline().strip().removeprefix("listening on http://")
            victim, survivor = two_workers(address)
            assert answer(ask(address, "/gray/2x2", b"short"))[0] == 400
            os.kill(victim, signal.SIGSTOP)
            asked = [ask(address, "/gray/1920x1080", IMAGE.tobytes()) for _ in range(3)]
            os.kill(victim, signal.SIGKILL)
            assert list(map(answer, asked)) == [(200, GRAY)] * 3
            assert survivor in two_workers(address, other_than=victim)
        finally:
            service.terminate()
    assert service.returncode == 0
