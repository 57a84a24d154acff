"""Users' own classes."""

import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest

import aiocomm.testing
from aiocomm import ProtocolError, register_type
from tests.collectives.worlds import one_loop
from tests.datatypes.samples import Batch, Colour
from tests.support import peer_process

SCRIPT = """
import dataclasses, enum
aiocomm.register_type(dataclasses.make_dataclass("Batch", FIELDS))
aiocomm.register_type(enum.Enum("Colour", ["RED"]))
async with aiocomm.Worker() as worker:
    server = await worker.connect(ADDRESS)
    while True:
        try:
            await server.send(await server.recv())
        except aiocomm.ProtocolError as error:
            await server.send(str(error))
"""


@pytest.mark.parametrize("fields", [["owner", "step"], ["step"]])
@one_loop
async def test_another_process_knows_a_class_by_its_name_and_fields(fields):
    @register_type
    @dataclasses.dataclass
    class Unknown:
        pass

    async with (
        aiocomm.Worker() as worker,
        peer_process(SCRIPT, FIELDS=fields, ADDRESS=str(await worker.listen())),
    ):
        client = await worker.accept()
        for data in Unknown(), Colour.GREEN, Colour.RED, Batch(1, "me"):
            await client.send(data)
        assert "Unknown'; call aiocomm.register_type" in await client.recv()
        assert "Colour has no member 'GREEN' here" in await client.recv()
        assert await client.recv() is Colour.RED
        found = await client.recv()
    assert found == Batch(1, "me") if "owner" in fields else "has the fields ['step']" in found


@one_loop
async def test_a_dataclass_is_restored_without_running_its_constructor(pair):
    @register_type
    @dataclasses.dataclass
    class Scaled:
        value: int
        factor: dataclasses.InitVar[int]
        history: list = dataclasses.field(init=False, default_factory=list)

        def __post_init__(self, factor):
            self.value *= factor

        @functools.cached_property
        def helper(self):
            return object()

    sent = Scaled(2, 3)
    sent.history.append(sent.helper is not None)
    await pair.client.send(sent)
    assert vars(await pair.server.recv()) == {"value": 6, "history": [True]}


@one_loop
async def test_a_registered_array_or_bytes_keeps_its_class(pair):
    class Metres(np.ndarray):
        pass

    class Digest(bytes):
        pass

    register_type(Metres, np.asarray, lambda array: array.view(Metres))
    register_type(Digest, bytes, Digest)
    for data in np.ones(2).view(Metres), Digest(b"a"):
        await pair.client.send(data)
        assert type(await pair.server.recv()) is type(data)


@one_loop
async def test_a_shared_array_inside_goes_by_reference():
    async with aiocomm.testing.endpoint_pair("shm") as pair:
        shared = aiocomm.zeros(10)
        await pair.client.send(Batch(0, aiocomm.by_reference(shared)))
        (await pair.server.recv()).owner[0] = 1
        assert shared[0] == 1


@one_loop
async def test_a_function_that_raises_fails_only_its_own_message(pair):
    class Ratio:
        def __init__(self, divisor):
            self.divisor = divisor

    register_type(Ratio, lambda ratio: 1 // ratio.divisor, lambda inverse: Ratio(1 // inverse))
    with pytest.raises(ZeroDivisionError):
        pair.client.send(Ratio(0))
    await pair.client.send(Ratio(2))
    await pair.client.send(Ratio(1))
    with pytest.raises(ProtocolError, match="by zero"):
        await pair.server.recv()
    assert (await pair.server.recv()).divisor == 1


def test_a_name_belongs_to_one_class_unless_that_is_defined_again():
    def define(module):
        cls = dataclasses.make_dataclass("Twice", [])
        cls.__module__ = module
        return cls

    for module in "__main__", "first", "first":
        assert register_type(cls := define(module)) is cls
    with pytest.raises(ValueError, match=r"name of first\.Twice already"):
        register_type(define("second"))
    register_type(define("second"), name="second.Twice")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((Batch(0),), "takes a class"),
        ((dict, list, dict), "sent as it is"),
        ((range,), "needs the functions"),
        ((range, list), "must both be functions"),
    ],
)
def test_a_bad_registration_is_refused(arguments, phrase):
    with pytest.raises(TypeError, match=phrase):
        register_type(*arguments)


SPAWNING_SCRIPT = """
import asyncio, dataclasses, fractions, aiocomm

@aiocomm.register_type
@dataclasses.dataclass
class Share:
    size: fractions.Fraction

aiocomm.register_type(fractions.Fraction, str, fractions.Fraction)

async def main(comm):
    return await comm.broadcast(Share(fractions.Fraction(1, 3)))

assert asyncio.run(aiocomm.spawn(main, 2)) == [Share(fractions.Fraction(1, 3))] * 2
"""


def test_what_a_script_registers_holds_in_the_processes_that_it_spawns():
    assert subprocess.run([sys.executable, "-c", SPAWNING_SCRIPT], timeout=100).returncode == 0
