"""What a broken peer might send about a stream."""

import msgpack
import pytest

import aiocomm
from aiocomm.testing import ScriptedLink, ScriptedTransport, endpoint_pair
from tests.engine.test_bad_frames import MESSAGE, PARKED, STRUCTURE, begin, deliver, frame
from tests.streams.helpers import Source, collect
from tests.support import until

WINDOW, END, SUBSCRIBED, SKIP = range(16, 20)
CALLS, ITEMS = 1, 3
RESULTS, UPLOAD = 2, 3  # the numbers of an endpoint's first call that has streams

BROKEN = {
    "past the window": [frame(MESSAGE, context=ITEMS, tag=RESULTS)] * 5000,
    "two items at once": [
        begin(1 << 30, number=number, context=ITEMS, tag=RESULTS, flags=PARKED) for number in (1, 2)
    ],
    "an end without a reply": [frame(END, number=RESULTS)],
    "a skip that was not allowed": [frame(SKIP, number=RESULTS, tag=1)],
    "a window that overflows": [frame(WINDOW, number=UPLOAD, tag=2**63)],
}


def call_frame(terms, *arguments, handler="echo"):
    meta = msgpack.packb([terms, None, *arguments])
    tag = aiocomm._fast.code_of_name(handler) << 32 | 1
    return frame(MESSAGE, meta, format=STRUCTURE, context=CALLS, number=len(meta), tag=tag)


@pytest.mark.parametrize("frames", BROKEN.values(), ids=BROKEN)
async def test_a_broken_frame_fails_the_stream(pair, frames):
    items = pair.client.stream("echo", Source()())
    deliver(pair.client, *frames)
    with pytest.raises(aiocomm.ProtocolError):
        await collect(items)
    assert pair.client.worker.statistics().unread_messages == 0


async def test_frames_for_a_stream_that_is_not_open_are_ignored(pair):
    deliver(pair.client, *(frame(kind, number=8, tag=1) for kind in range(WINDOW, SKIP + 1)))
    deliver(pair.client, frame(MESSAGE, context=ITEMS, tag=8))
    assert not pair.client.closed and pair.client.statistics().unread_messages == 0


@pytest.mark.parametrize(
    "terms",
    [
        [],
        ["echo", "stream", 2, 1, 1],
        ["echo", "other", 2, 1, 1, None],
        ["echo", "stream", 3, 1, 1, None],
        ["echo", "stream", 2, -1, 1, None],
        ["echo", "stream", 2, 1, 2**40, None],
        ["echo", "call", 2, 1, 1, 1],
        ["echo", "call", 2, 1, 1, -1],
        ["echo", "call", 2, 1, 1, "keyword"],
        ["echo", "call", 2, 1, 1, []],
    ],
    ids=str,
)
async def test_malformed_terms_are_answered_with_an_error(terms):
    async with endpoint_pair(ScriptedTransport()) as (_, server):
        server.worker.register("echo", lambda items: items)
        deliver(server, call_frame(terms, None))
        await until(lambda: any(b"malformed" in each for each in ScriptedLink.of(server).frames))
        assert not server.closed
