"""An HTTP service that hands images to a pool of processes uncopied, and survives their deaths.

    pip install aiohttp
    python examples/image_service.py --port 8080
    head -c 6220800 /dev/urandom | curl --data-binary @- -o gray.raw localhost:8080/gray/1920x1080
    curl localhost:8080/workers    # their process ids: kill one, and go on

A request's body is raw RGB, and the response has one byte for each pixel.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import Process

import numpy as np
import uvloop
from aiohttp import web
from numpy.typing import NDArray

import aiocomm

Image = NDArray[np.uint8]

ATTEMPTS = 3  # an image that kills its worker must not go round for ever
MAX_PIXELS = 8192 * 8192
RESTART_SECONDS = 0.1
LUMA = np.array([77, 150, 29], np.uint16)


def to_gray(image: Image) -> object:
    # The input is left as it is, so that another worker can start again from it.
    gray = aiocomm.empty(image.shape[:2], np.uint8)
    gray[:] = image @ LUMA >> 8
    return aiocomm.by_reference(gray)


async def work(address: str) -> None:
    async with aiocomm.Worker() as worker:
        worker.register("gray", to_gray)
        front_end = await worker.connect(address)
        await front_end.send(os.getpid())
        await front_end.wait_closed()


class Pool:
    def __init__(self, worker: aiocomm.Worker) -> None:
        self.worker = worker
        self.process_ids: dict[aiocomm.Endpoint, int] = {}
        self.idle: asyncio.Queue[aiocomm.Endpoint] = asyncio.Queue()

    async def keep_one_process_running(self) -> None:
        command = [sys.executable, __file__, "--work-for", str(self.worker.address)]
        while True:
            # In a session of its own, so that Ctrl-C reaches only the front end.
            process = await asyncio.create_subprocess_exec(*command, start_new_session=True)
            try:
                status = await process.wait()
            finally:
                await stop(process)
            print(f"worker {process.pid} ended with status {status}; starting another", flush=True)
            await asyncio.sleep(RESTART_SECONDS)

    async def enlist(self, endpoint: aiocomm.Endpoint) -> None:
        self.process_ids[endpoint] = await endpoint.recv()
        self.idle.put_nowait(endpoint)
        await endpoint.wait_closed()
        del self.process_ids[endpoint]

    async def gray(self, image: Image) -> Image:
        for _ in range(ATTEMPTS):
            while (endpoint := await self.idle.get()).closed:
                pass
            try:
                result: Image = await endpoint.call("gray", aiocomm.by_reference(image))
            except ConnectionError as error:
                print(f"retrying a request: {error}", flush=True)
            else:
                return result
            finally:
                self.idle.put_nowait(endpoint)
        raise web.HTTPServiceUnavailable(text=f"{ATTEMPTS} workers died on this image\n")

    async def handle_gray(self, request: web.Request) -> web.Response:
        return web.Response(body=(await self.gray(await read_image(request))).reshape(-1).data)

    async def handle_workers(self, request: web.Request) -> web.Response:
        return web.json_response(list(self.process_ids.values()))


async def stop(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


async def read_image(request: web.Request) -> Image:
    """The request's body, in memory that the workers can map."""
    width, height = int(request.match_info["width"]), int(request.match_info["height"])
    if not 0 < width * height <= MAX_PIXELS:
        raise web.HTTPBadRequest(text=f"an image has from 1 to {MAX_PIXELS} pixels\n")
    if request.content_length != 3 * width * height:
        raise web.HTTPBadRequest(text=f"send {3 * width * height} bytes, and a Content-Length\n")
    image = aiocomm.empty((height, width, 3), np.uint8)
    rest = image.reshape(-1).data
    while rest.nbytes:
        if not (chunk := await request.content.read(rest.nbytes)):
            raise web.HTTPBadRequest(text="the image is cut short\n")
        rest[: len(chunk)] = chunk
        rest = rest[len(chunk) :]
    return image


async def serve(port: int, processes: int) -> None:
    stopping = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with aiocomm.Worker() as worker, asyncio.TaskGroup() as group:
        await worker.listen()
        pool = Pool(worker)
        app = web.Application()
        app.router.add_post(r"/gray/{width:\d{1,9}}x{height:\d{1,9}}", pool.handle_gray)
        app.router.add_get("/workers", pool.handle_workers)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        tasks = [group.create_task(pool.keep_one_process_running()) for _ in range(processes)]
        tasks.append(group.create_task(worker.serve(pool.enlist)))
        print(f"listening on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await stopping.wait()
        await runner.cleanup()
        for task in tasks:
            task.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Turn RGB images gray, over HTTP.")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--work-for", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    if arguments.work_for:
        uvloop.run(work(arguments.work_for))
    else:
        uvloop.run(serve(arguments.port, arguments.workers))
