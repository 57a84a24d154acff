"""A grpc.aio echo over a Unix socket, the twin of `call` in `aiocomm.bench.loops`."""

from __future__ import annotations

import tempfile

import grpc
import numpy as np
import uvloop

import aiocomm
from aiocomm.bench.loops import main
from aiocomm.bench.trial import Trial


async def echo(request: bytes, context: object) -> bytes:
    return request


async def call(comm: aiocomm.Communicator, trial: Trial) -> None:
    if trial.rank:
        return await answer_calls(comm, trial)
    request, reply = trial.source.tobytes(), b""
    async with grpc.aio.insecure_channel(await comm.broadcast(None, 1)) as channel:
        remote_echo: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        remote_echo = channel.unary_unary("/bench/Echo")
        async for batch in trial.batches():
            for _ in batch:
                reply = await remote_echo(request)
    trial.target[:] = np.frombuffer(reply, np.float32)
    await comm.barrier()


async def answer_calls(comm: aiocomm.Communicator, trial: Trial) -> None:
    server = grpc.aio.server()
    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
    with tempfile.TemporaryDirectory() as directory:
        address = f"unix:{directory}/socket"
        server.add_insecure_port(address)
        await server.start()
        await comm.broadcast(address, 1)
        async for _ in trial.batches():
            pass
        await comm.barrier()
        await server.stop(None)


if __name__ == "__main__":
    uvloop.run(main({"call": call}))
