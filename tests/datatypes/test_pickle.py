"""`pickle=True`, and who may make a worker unpickle."""

import contextlib
import threading
import types

import numpy as np
import pytest

import aiocomm
from aiocomm import ProtocolError
from aiocomm.testing import endpoint_pair
from tests.collectives.worlds import closing, errors, one_loop, reserved_address, results
from tests.datatypes.samples import Point
from tests.support import certificates

pytestmark = one_loop

UNPICKLED = []


def note_unpickling():
    UNPICKLED.append(True)


class Telltale:
    def __reduce__(self):
        return note_unpickling, ()


@contextlib.asynccontextmanager
async def connected(receiver_pickles, **options):
    async with (
        aiocomm.Worker(pickle=True, **options) as sender,
        aiocomm.Worker(pickle=receiver_pickles, **options) as receiver,
    ):
        yield await sender.connect(await receiver.listen()), await receiver.accept()


@pytest.mark.parametrize(
    ("receiver_pickles", "way", "complaint"),
    [
        (True, "shm", None),
        (True, "token", None),
        (True, "tls", None),
        (True, "loopback", "neither on this worker's shared memory nor behind a token or TLS"),
        (False, "shm", "does not have pickle=True"),
        (False, "token", "does not have pickle=True"),
    ],
)
async def test_only_a_trusted_peer_is_unpickled(receiver_pickles, way, complaint, tmp_path):
    secrets = {
        "token": {"token": "a secret of some length"},
        "tls": {"tls": certificates(tmp_path)()},
    }
    options = {"shared_memory": way == "shm", **secrets.get(way, {})}
    UNPICKLED.clear()
    async with connected(receiver_pickles, **options) as (sender, receiver):
        await sender.send([Telltale()])
        await sender.send("next")
        with (
            pytest.raises(ProtocolError, match=complaint) if complaint else contextlib.nullcontext()
        ):
            await receiver.recv()
        assert await receiver.recv() == "next"
    assert bool(UNPICKLED) == (complaint is None)


@pytest.mark.parametrize("shared_memory", [True, False])
async def test_a_collective_unpickles_under_the_same_rule(shared_memory):
    with reserved_address() as address:
        options = {"pickle": True, "shared_memory": shared_memory}
        async with closing(
            [aiocomm.Communicator(r, 2, address, **options) for r in (0, 1)]
        ) as comms:
            await results(comm.__aenter__() for comm in comms)
            gathered = [comm.allgather(range(comm.rank)) for comm in comms]
            if shared_memory:
                assert await results(gathered) == [[range(0), range(1)]] * 2
            else:
                await errors(gathered, aiocomm.AiocommError, "it is pickled")


async def test_only_what_has_no_other_form_is_pickled():
    async with endpoint_pair("shm", pickle=True) as pair:
        objects = np.array([None, range(2)], object)
        for data in objects, [lambda: 7, bytearray(1), Point(range(3), 0), {range(1): 1}]:
            await pair.client.send(data)
        assert (await pair.server.recv()).tolist() == objects.tolist()
        function, *others = await pair.server.recv()
        assert [function(), *others] == [7, b"\0", Point(range(3), 0), {range(1): 1}]
        assert type(others[0]) is bytes
        with pytest.raises(TypeError, match=r'at data\["a"\]\[1\]: cannot send or pickle a lock'):
            pair.client.send({"a": [range(1), threading.Lock()]})


async def test_the_buffers_of_a_pickle_are_sent_from_where_they_lie():
    async with endpoint_pair("shm", pickle=True, max_unread_bytes="4KiB") as pair:
        x = np.zeros(10_000)
        send = pair.client.send(types.SimpleNamespace(x=x))
        x[:] = 7
        found = (await pair.server.recv()).x
        assert (found == 7).all()
        assert found.flags.writeable
        await send
