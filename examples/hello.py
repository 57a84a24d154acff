"""Run with `aiocomm run -n 4 examples/hello.py`."""

import asyncio

import numpy as np

import aiocomm


async def main() -> None:
    async with aiocomm.init() as comm:
        await comm.send(f"hello from rank {comm.rank}", dest=(comm.rank + 1) % comm.world_size)
        print(await comm.recv(source=aiocomm.ANY))
        print(await comm.allreduce(np.full(3, comm.rank)))


asyncio.run(main())
