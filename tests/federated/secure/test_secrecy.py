"""What the server receives, and what a party refuses to tell it."""

import itertools
import struct
import sys

import msgpack
import numpy as np
import pytest

import aiocomm
from aiocomm.federated import FederatedServer, wire
from aiocomm.federated.secure import primitives, shamir, steps
from aiocomm.federated.secure.attempt import Attempt, MaskedVector
from aiocomm.federated.secure.party import Secrets
from aiocomm.federated.secure.steps import Prompt
from aiocomm.testing import FaultProxy
from tests.federated.helpers import arrived, each, federation, party, pass_deadline
from tests.federated.secure.gates import SECURE, Gate, pass_step_deadline

ATTEMPT = bytes(16)


@pytest.fixture
def replies(monkeypatch):
    """Every reply that reaches a server, in time or not, as (rank, prompt, reply)."""
    seen, accept = [], Attempt.accept

    def record(attempt, rank, question, reply):
        is_vector = isinstance(reply, MaskedVector)
        seen.append((rank, question.prompt, np.concatenate(reply.sections) if is_vector else reply))
        accept(attempt, rank, question, reply)

    monkeypatch.setattr(Attempt, "accept", record)
    return seen


def at_step(replies, step):
    return {rank: reply for rank, prompt, reply in replies if prompt.step == step}


def looks_random(words):
    """Each of the 64 bits is set in half of the words, within seven standard deviations."""
    ones = np.unpackbits(words.view(np.uint8)).reshape(-1, 64).mean(0)
    return abs(ones - 0.5).max() < 3.5 / words.size**0.5


async def test_no_byte_on_the_wire_gives_away_a_value_or_a_weight():
    values, weights = [0.8125, -1.4375, 2.6875], [1234.0, 56789.0, 4321.0]

    async def upload_of(rank, **settings):
        async with (
            FederatedServer(3, **settings) as server,
            FaultProxy(server.address) as proxy,
            party(proxy, rank, **settings) as watched,
            party(server, (rank + 1) % 3, **settings) as second,
            party(server, (rank + 2) % 3, **settings) as third,
        ):
            recorded = proxy.record()
            await each(
                [watched, second, third],
                lambda c: c.average(np.full(5000, values[c.rank], "f4"), weights[c.rank]),
            )
            return bytes(recorded)

    for rank, (value, weight) in enumerate(zip(values, weights, strict=True)):
        clear = [struct.pack("<2f", value, value), struct.pack(">d", weight)]
        encoded = [
            struct.pack("<d", weight),
            struct.pack("<q", int(value * weight * 2**32)),
            int(weight * 2**64).to_bytes(16, "little"),
        ]
        in_the_clear, secure = await upload_of(rank), await upload_of(rank, **SECURE)
        assert all(pattern in in_the_clear for pattern in clear)
        assert not any(pattern in secure for pattern in clear + encoded)


async def test_all_that_the_server_learns_leaves_each_vector_masked(replies, monkeypatch):
    """Rank 3 is taken for a drop-out, and its vector arrives all the same."""
    async with federation(4, quorum=3, **SECURE) as (server, parties):
        gate = Gate(monkeypatch, "mask", 3)
        requests = [comm.average(np.zeros(5000, "f4")) for comm in parties]
        await gate.reached()
        await pass_step_deadline(server, 3)
        gate.open()
        for request in requests:
            assert not (await request).any()
    attempt, vectors = replies[0][1].attempt, at_step(replies, "mask")
    public = {rank: keys[32:] for rank, keys in at_step(replies, "advertise").items()}
    *seeds, private = shamir.combine(
        {
            holder: [*steps.records_in(data, shamir.SHARE_BYTES, range(4)).values()]
            for holder, data in at_step(replies, "unmask").items()
        }
    )
    dropped = primitives.KeyPair(private)
    assert dropped.public == public[3]
    assert not {primitives.KeyPair(seed).public for seed in seeds} & {*public.values()}

    known = {rank: [primitives.self_mask(seed, attempt)] for rank, seed in enumerate(seeds)}
    known[3] = []
    for rank in range(3):
        agreed = dropped.agree(public[rank])
        known[rank].append(primitives.pairwise_mask(agreed, attempt, rank, 3))
        known[3].append(primitives.pairwise_mask(agreed, attempt, 3, rank))
    for rank, masks in known.items():
        stream = primitives.MaskStream(mask.negated() for mask in masks)
        stream.add_to(vectors[rank][:4], is_wide=True)
        stream.add_to(vectors[rank][4:], is_wide=False)
    for count in range(1, 5):
        for ranks in itertools.combinations(range(4), count):
            total = sum(vectors[rank] for rank in ranks)[4:]
            assert not total.any() if ranks == (0, 1, 2) else looks_random(total)


async def test_no_key_or_mask_serves_twice(replies, monkeypatch):
    x = np.zeros(70_000, "f4")
    async with federation(**SECURE) as (_, parties):
        await each(parties, lambda c: c.allreduce(x))
        gate, requests = Gate(monkeypatch, "mask", 2), [comm.allreduce(x) for comm in parties]
        await gate.reached()
        requests[2].cancel()
        await parties[2].latest()
        await each([*requests[:2], parties[2].allreduce(x)], lambda request: request)
    keys = [reply for _, prompt, reply in replies if prompt.step == "advertise"]
    assert len({half for pair in keys for half in (pair[:32], pair[32:])}) == 2 * 3 * 3
    words = np.concatenate([reply for _, prompt, reply in replies if prompt.step == "mask"])
    assert words.size > 6 * x.size
    assert np.unique(words).size > words.size - 2  # One pair may agree by chance.


async def test_parties_refuse_a_server_that_settles_for_too_few():
    async with federation(6, **SECURE) as (server, parties):
        server._coordinator.rounds._quorum = 3
        requests = [comm.average(1.0) for comm in parties[:3]]
        await arrived(server, 0, 1, 2)
        pass_deadline(server)
        for request in requests:
            with pytest.raises(aiocomm.ProtocolError, match="fewer than 4"):
                await request


def after_sharing(size):
    """Rank 0's secrets, and the prompt that asks it to mask."""
    everyone, ranks = [Secrets(ATTEMPT, rank, size, False) for rank in range(size)], (*range(size),)
    prompt = Prompt("share", ATTEMPT, ranks, b"".join(each.advertise() for each in everyone))
    sealed = b"".join(each.share(prompt)[: steps.SEALED_BYTES] for each in everyone)
    return everyone[0], Prompt("mask", ATTEMPT, ranks, sealed[steps.SEALED_BYTES :])


@pytest.mark.parametrize(
    ("size", "ranks", "words"),
    [
        (3, (0, 1), "fewer than 3"),
        (6, (0, 1, 2), "fewer than 4"),
        (5, (0, 1, 1), "wrong parties"),
        (5, (0, 1, 5), "wrong parties"),
        (5, (1, 2, 3), "wrong parties"),
    ],
)
def test_a_party_does_not_unmask_for_too_few(size, ranks, words):
    own, prompt = after_sharing(size)
    own.mask(prompt)
    with pytest.raises(aiocomm.ProtocolError, match=words):
        own.unmask(Prompt("unmask", ATTEMPT, ranks))


def test_a_party_never_reveals_both_of_anothers_secrets():
    own, prompt = after_sharing(5)
    own.mask(prompt)
    first = Prompt("unmask", ATTEMPT, (0, 1, 2, 3))
    assert own.unmask(first) == own.unmask(first)
    for ranks in (0, 1, 2), (0, 1, 2, 3, 4):
        with pytest.raises(aiocomm.ProtocolError, match="two ways"):
            own.unmask(first._replace(ranks=ranks))


def test_changed_shares_and_repeated_keys_are_noticed():
    own, prompt = after_sharing(3)
    with pytest.raises(aiocomm.ProtocolError, match="changed on their way"):
        own.mask(prompt._replace(data=prompt.data[::-1]))
    own = Secrets(ATTEMPT, 0, 3, False)
    with pytest.raises(aiocomm.ProtocolError, match="repeated public key"):
        own.share(Prompt("share", ATTEMPT, (0, 1, 2), own.advertise() * 3))


async def test_wrong_shares_are_an_error_and_never_a_wrong_result(monkeypatch):
    unmask = Secrets.unmask
    monkeypatch.setattr(Secrets, "unmask", lambda own, prompt: unmask(own, prompt)[::-1])
    async with federation(**SECURE) as (_, parties):
        for error in await each(parties, lambda c: c.average(1.0)):
            assert isinstance(error, aiocomm.ProtocolError)
            assert "did not cancel" in str(error)


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32, bytes(range(32))])
def test_a_threshold_of_shares_restores_a_secret_and_fewer_do_not(secret):
    shares = shamir.split(secret, 3, [0, 2, 3, 7, 500])
    for count in range(1, 6):
        for holders in itertools.combinations(shares, count):
            [restored] = shamir.combine({holder: [shares[holder]] for holder in holders})
            assert (restored == secret) == (count >= 3)


def described(outline):
    [own] = aiocomm._fast.ExchangePlan("allgather", 0, 1, sys.maxsize, outline, 0, None).payloads
    return [[own.envelope, own.contents.tobytes()]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (["allreduce", 1, ["int64", "sum"], [[b"", bytes(8)]]], "in the clear"),
        (["secure", 1, ["max"], described((0, "int8", False, []))], "unknown call"),
        (["secure", 1, ["avg"], described((0, "int8", False, []))], "Cannot reduce"),
        (["secure", 1, ["sum"], described((0, "int8", False, [1 << 50]))], "max_message_bytes"),
        (["secure", 1, ["average"], described([(1, "int8", False, [])])], "bad secure"),
        (["secure", 1, ["average"], described({"w": "text"})], "bad secure"),
    ],
)
async def test_the_server_refuses_clear_and_malformed_calls(call, words):
    async with FederatedServer(3, **SECURE) as server, aiocomm.Worker() as worker:
        endpoint = await worker.connect(server.address)
        for message in ["join", wire.SECURE_VERSION, 0, 3, b"session", False], call:
            await endpoint.send(msgpack.packb(message), wire.HEAD)
            answer = msgpack.unpackb(await endpoint.recv(wire.HEAD))
        assert answer[0] in ("expelled", "refused")
        assert words in answer[2]
