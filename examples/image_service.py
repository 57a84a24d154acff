"""An HTTP service that hands images to a pool of processes uncopied, and survives their deaths.

    pip install aiohttp
    python examples/image_service.py --port 8080
    head -c 6220800 /dev/urandom | curl --data-binary @- -o gray.raw localhost:8080/gray/1920x1080
    curl localhost:8080/workers    # their process ids: kill one, and go on

A request's body is raw RGB, and the response has one byte for each pixel.
"""

import argparse
import asyncio
import signal
from typing import Any

import numpy as np
import uvloop
from aiohttp import web
from numpy.typing import NDArray

import aiocomm

Image = NDArray[np.uint8]

POOL = web.AppKey("pool", aiocomm.Pool)
MAX_PIXELS = 8192 * 8192
LUMA = np.array([77, 150, 29], np.uint16)


def to_gray(image: Any) -> Any:
    gray = aiocomm.empty(image.shape[:2], np.uint8)
    gray[:] = image @ LUMA >> 8
    return aiocomm.by_reference(gray)


async def handle_gray(request: web.Request) -> web.Response:
    image = aiocomm.by_reference(await read_image(request))
    try:
        gray = await request.app[POOL].call(to_gray, image)
    except aiocomm.PeerFailedError as error:
        raise web.HTTPServiceUnavailable(text=f"{error}\n") from None
    return web.Response(body=gray.reshape(-1).data)


async def handle_workers(request: web.Request) -> web.Response:
    return web.json_response(request.app[POOL].pids)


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
    app = web.Application()
    app.router.add_post(r"/gray/{width:\d{1,9}}x{height:\d{1,9}}", handle_gray)
    app.router.add_get("/workers", handle_workers)
    async with aiocomm.Pool(processes) as app[POOL]:
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"listening on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await stopping.wait()
        await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Turn RGB images gray, over HTTP.")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    uvloop.run(serve(arguments.port, arguments.workers))
