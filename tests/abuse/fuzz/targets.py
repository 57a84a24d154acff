"""The parsers, fed as a peer would feed them. Each may refuse its input, but only in its own way.

A target is a context manager that gives `async def feed(data)`. `SEEDS` has valid inputs for each.
"""

import asyncio
import contextlib
import socket
import struct

import msgpack
import numpy as np

import aiocomm
from aiocomm.federated import xgboost_wire
from aiocomm.testing import ScriptedLink, ScriptedTransport, endpoint_pair
from tests.datatypes.samples import every_kind
from tests.engine.test_bad_frames import BROKEN, DATA, MESSAGE, begin, deliver, frame
from tests.streams import test_bad_frames as streams
from tests.streams.helpers import Source, collect

# Inputs are cut here, and each piece gets its true length, which mutation would seldom keep.
CUT = b"\xa5CUT"
HEADER_BYTES = 24
SMALL = {"max_message_bytes": "1MiB", "max_unread_messages": 16, "spin": 0}


@contextlib.asynccontextmanager
async def address():
    async def feed(data):
        for form in data, data.decode(errors="surrogateescape"):
            try:
                parsed = aiocomm.Address.parse(form)
            except aiocomm.ConfigError:
                continue
            assert aiocomm.Address.parse(bytes(parsed)) == parsed
            assert str(aiocomm.Address.parse(str(parsed))) == str(parsed)

    yield feed


@contextlib.asynccontextmanager
async def xgboost():
    async def feed(data):
        for method in "Allgather", "AllgatherV", "Allreduce", "Broadcast":
            with contextlib.suppress(aiocomm.AiocommError):
                xgboost_wire.read_call(method, data, 3)

    yield feed


@contextlib.asynccontextmanager
async def arrays():
    """Two bytes of format and flags, then the metadata and the body."""

    async def feed(data):
        format, flags = data[:2].ljust(2, b"\0")
        meta, _, body = data[2:].partition(CUT)
        fields = {"format": format % 17, "flags": flags % 8, "number": len(meta)}
        server = pairs[-1].server
        deliver(server, frame(MESSAGE, meta + body, **fields))
        try:
            touch(await server.recv())
        except aiocomm.NotSupportedError:  # a dtype that is not installed: it stays queued
            await reconnect()
        except aiocomm.ProtocolError:
            assert not server.closed
        # The real peer has not spent this credit, and would in time give it back.
        if server.statistics().messages_received > 500:
            await reconnect()

    async def reconnect():
        await stack.aclose()
        pairs[:] = [await stack.enter_async_context(endpoint_pair(ScriptedTransport()))]

    async with contextlib.AsyncExitStack() as stack:
        pairs = []
        await reconnect()
        yield feed


def touch(data):
    """Read every byte, so that the sanitizer sees an array that lies outside its message."""
    if type(data) is np.ndarray and data.dtype.kind != "T":
        assert not data.dtype.hasobject
        assert not data.nbytes or len(data.tobytes()) == data.nbytes
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            touch(item)


@contextlib.asynccontextmanager
async def frames():
    """Through a real socket, to an endpoint with receives, sends, calls and streams under way."""

    async def feed(data):
        client, server = await other.connect(location), await worker.accept()
        guarded = np.zeros(300, np.uint8)
        requests = [server.recv_into(guarded[100:200]), server.recv(aiocomm.ANY), server.flush()]
        requests += [server.send(b"?", complete="matched"), server.call("echo", 1), server.recv(1)]
        readers = [server.stream("echo", Source()()), server.subscribe("t", "skip")]
        requests += map(collect, readers)
        raw = client._link.socket
        raw.sendall(b"".join(map(with_true_length, data.split(CUT))) if CUT in data else data)
        raw.shutdown(socket.SHUT_WR)
        requests += [topic.publish(bytes(size)) for size in (1, 1000)]
        for request in requests:
            with contextlib.suppress(aiocomm.AiocommError):
                touch(await request)
        for endpoint in client, server:
            endpoint.abort()
            await endpoint.wait_closed()
        assert topic.subscribers == 0
        assert not guarded[:100].any() and not guarded[200:].any()
        held = worker.statistics()
        assert (held.unread_messages, held.committed_bytes) == (0, 0), held

    options = {"shared_memory": False, **SMALL}
    async with aiocomm.Worker(**options) as worker, aiocomm.Worker(**options) as other:
        worker.register("echo", lambda *arguments, **keywords: arguments)
        worker.register("relay", lambda items: items)
        topic, location = worker.topic("t", retain=True), await worker.listen()
        yield feed


def with_true_length(piece):
    piece = piece.ljust(HEADER_BYTES, b"\0")
    return piece[:4] + struct.pack("<I", len(piece) - HEADER_BYTES) + piece[8:]


@contextlib.asynccontextmanager
async def handshake():
    """The same messages go to a listener and to a dialler."""

    async def say(data, reader, writer):
        writer.write(b"".join(map(with_prefix, data.split(CUT))) if CUT in data else data)
        with contextlib.suppress(OSError):
            writer.write_eof()
            await reader.read()
        writer.transport.abort()

    async def feed(data):
        await say(data, *await asyncio.open_connection(location.host, location.port))
        endpoint = worker.endpoint(impostor.sockets[0].getsockname(), timeout=None)
        await say(data, *await callers.get())
        endpoint.abort()
        for each in list(worker._endpoints):
            each.abort()

    callers = asyncio.Queue()
    impostor = await asyncio.start_server(lambda *ends: callers.put_nowait(ends), "127.0.0.1")
    async with impostor, aiocomm.Worker(shared_memory=False, **SMALL) as worker:
        location = await worker.listen()
        yield feed


def with_prefix(piece):
    return b"\x89aiocomm" + struct.pack("<I", len(piece)) + piece


async def array_seeds():
    record = np.dtype([("a", "<i4", (2,)), ("b", [("c", ">f8")])])
    samples = [np.ones((2, 3)), np.float32(1), np.zeros(2, record), np.array(["a"]), b"bytes"]
    async with endpoint_pair(ScriptedTransport()) as (client, server):
        for sample in [*samples, {"all": tuple(samples), 1: [None, 1.5]}, *every_kind()]:
            await client.send([sample])
            await server.recv()
        sent = [each for each in ScriptedLink.of(client).frames if each[0] == MESSAGE]
    seeds = [b"\3\1" + struct.pack("<2q", 2, 2) + CUT + b"1234"]
    seeds.append(b"\2\1" + msgpack.packb(["<M8[s]", [1]]) + CUT + bytes(8))
    for each in sent:
        end = HEADER_BYTES + int.from_bytes(each[12:16], "little")
        seeds.append(bytes([each[2], each[1]]) + each[HEADER_BYTES:end] + CUT + each[end:])
    return seeds


def _frame_seeds():
    call = msgpack.packb(["echo", None, 1])
    tag = aiocomm._fast.code_of_name("echo") << 32
    valid = [
        [begin(5), frame(DATA, b"12345", number=1), frame(MESSAGE, b"ab", tag=1)],
        [frame(MESSAGE, call, format=1, context=1, number=len(call), tag=tag), frame(14, tag=tag)],
        *([begin(5, flags=8), frame(kind, number=1, tag=325)] for kind in range(3, 15)),
    ]
    items = [frame(MESSAGE, b"ab", context=3, tag=number) for number in (2, 3, 4)]
    items += [begin(5000, context=3, tag=4, flags=8)]
    for terms in ["relay", "stream", 2, 1, 9, 0], ["t", "skip", 2, 1, 0, None]:
        opening = streams.call_frame(terms, None, handler="relay")
        for kind in range(16, 20):
            valid += [[opening, *items, frame(kind, context=1, number=n, tag=1)] for n in (2, 3, 4)]
    return [CUT.join(each) for each in [*valid, *BROKEN.values(), *streams.BROKEN.values()]]


def _handshake_seeds():
    hello = {"version": 1, "nonce": bytes(16), "token": False}
    introduction = {"proof": b"", "uid": 7, "capabilities": ["messages"], "segment_size": 1024}
    introduction |= {"max_message_bytes": 99, "host_id": 1, "connection_id": 2, "process": b"p"}
    introduction |= {"offers": {"shm": ["a", b"b"]}, "lacking": {"x": "y"}, "watch": b"key"}
    choice = {"choice": "tcp", "reason": "none", "credit": [4096, 4, 4096]}
    talks = [[hello, introduction, choice], [hello, {"refused": "no"}], [{"watch": b"key"}, {}]]
    talks += [[hello, introduction | {"call": [7, 1]}, {"declined": "no"}], [{"tls": True}, {}]]
    return [CUT.join(map(msgpack.packb, talk)) for talk in talks]


def _address_seeds():
    full = aiocomm.Address("::1", 80, 7, {"segment_size": 1024})
    return [bytes(full), str(full).encode(), b" Example.org:7000\n", b"10.0.0.1:1"]


TARGETS = {each.__name__: each for each in (address, arrays, frames, handshake, xgboost)}
SEEDS = {
    "address": _address_seeds,
    "arrays": lambda: asyncio.run(array_seeds()),
    "frames": _frame_seeds,
    "handshake": _handshake_seeds,
    "xgboost": lambda: [b"\x08\x01\x10\x02\x1a\x04abcd\x20\x01\x28\x02"],
}
