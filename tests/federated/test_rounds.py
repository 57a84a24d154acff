"""The state machine, without I/O."""

import numpy as np
import pytest

from aiocomm import AbortedError, ConfigError, MismatchError, StateError
from aiocomm._fast import Operand
from aiocomm._kernels.reduce import find_reduction
from aiocomm.federated.aggregation import Aggregate, Input, Payload, aggregate, to_reduce
from aiocomm.federated.rounds import REMEMBERED_ROUNDS, Rounds

AVERAGE, BARRIER = Input(("average",)), Input(("barrier",))


def joined(size=3, **settings):
    rounds = Rounds(size, **settings)
    for rank in range(size):
        rounds.join(rank, b"first")
    return rounds


def play(rounds, call, submitted, ranks=(0, 1, 2)):
    for rank in ranks:
        assert rounds.submit(rank, call, submitted) is None
    return rounds.close()


def test_a_repeated_call_counts_once_and_gets_the_same_outcome():
    rounds = joined()
    for rank in (0, 0, 1):
        rounds.submit(rank, 1, BARRIER)
    assert not rounds.is_complete
    outcome = play(rounds, 1, BARRIER, [2])
    assert rounds.submit(0, 1, BARRIER) is outcome
    assert not rounds.inputs


@pytest.mark.parametrize(
    ("submitted", "ranks", "succeeds"),
    [(AVERAGE, [0, 2], True), (AVERAGE, [0], False), (BARRIER, [0, 2], False)],
)
def test_only_an_average_with_its_quorum_survives_the_deadline(submitted, ranks, succeeds):
    outcome = play(joined(quorum=2), 1, submitted, ranks)
    assert isinstance(outcome.result, Aggregate if succeeds else TimeoutError)


def test_a_latecomer_skips_to_the_current_average():
    rounds = joined(quorum=2)
    *_, current = (play(rounds, call, AVERAGE, [0, 1]) for call in range(1, 40))
    assert rounds.submit(2, 1, AVERAGE) is current
    assert rounds.submit(2, 2, AVERAGE) is None


def test_stale_and_early_calls_are_refused_and_change_nothing():
    rounds = joined()
    for call in range(1, REMEMBERED_ROUNDS + 2):
        play(rounds, call, BARRIER)
    for call, submitted, words in [
        (1, BARRIER, "stale"),
        (5, AVERAGE, "stale"),
        (99, BARRIER, "only"),
    ]:
        with pytest.raises(StateError, match=words):
            rounds.submit(0, call, submitted)
    assert not rounds.inputs


def test_a_large_result_is_remembered_for_one_round():
    rounds = joined()
    large = Input(("allgather",), Payload(b"", Operand(np.empty(1 << 20))))
    outcome = play(rounds, 1, large)
    assert rounds.submit(0, 1, large) is outcome
    play(rounds, 2, large)
    with pytest.raises(StateError, match="stale"):
        rounds.submit(0, 1, large)


def test_a_mismatch_is_reported_ahead_of_a_missing_rank():
    rounds = joined()
    rounds.submit(0, 1, AVERAGE)
    assert isinstance(play(rounds, 1, BARRIER, [2]).result, MismatchError)


def test_a_rank_belongs_to_its_session_until_another_takes_it():
    rounds = joined()
    with pytest.raises(ConfigError, match="connected already"):
        rounds.join(0, b"second")
    rounds.depart(0, in_order=False)
    rounds.join(0, b"second")
    with pytest.raises(AbortedError, match="lost its place"):
        rounds.join(0, b"first", resuming=True)


def test_a_job_survives_losing_every_connection():
    rounds = joined()
    outcome = play(rounds, 1, AVERAGE)
    for rank in range(3):
        rounds.depart(rank, in_order=False)
    rounds.join(1, b"first", resuming=True)
    assert rounds.submit(1, 1, AVERAGE) is outcome


@pytest.mark.parametrize("in_order", [True, False])
def test_nothing_of_a_job_reaches_the_next(in_order):
    rounds = joined()
    play(rounds, 1, AVERAGE)
    rounds.submit(0, 2, AVERAGE)
    for rank in range(3):
        rounds.depart(rank, in_order)
    rounds.join(1, b"second")
    assert (rounds.job, rounds.number, rounds.inputs) == (2, 1, {})
    assert rounds.catch_up(1, 1) is None


def test_a_party_early_for_the_next_job_keeps_its_input():
    rounds = joined()
    play(rounds, 1, AVERAGE)
    rounds.depart(0, in_order=True)
    rounds.join(0, b"second")
    rounds.submit(0, 1, BARRIER)
    for rank in (1, 2):
        rounds.depart(rank, in_order=True)
        rounds.join(rank, b"second")
    outcome = play(rounds, 1, BARRIER, [1, 2])
    assert (rounds.job, outcome.number, outcome.contributors) == (2, 1, (0, 1, 2))


def test_catching_up_goes_on_after_the_average_and_past_failed_rounds():
    rounds = joined()
    average = play(rounds, 1, AVERAGE)
    play(rounds, 2, BARRIER, [0, 1])
    rounds.depart(2, in_order=False)
    rounds.join(2, b"second")
    assert rounds.catch_up(2, 1) is average
    assert rounds.submit(2, 1, BARRIER) is None


@pytest.mark.parametrize("kind", ["allreduce", "average"])
def test_a_large_round_is_worked_out_in_short_steps_over_its_first_input(kind):
    arrays = [np.full(1 << 21, rank, np.float32) for rank in range(3)]
    payloads = [Payload(b"", Operand(array)) for array in arrays]
    result = aggregate(
        [
            to_reduce(payload, find_reduction(np.float32, "avg"))
            if kind == "allreduce"
            else Input(("average",), payload, arrays=[array])
            for payload, array in zip(payloads, arrays, strict=True)
        ]
    )
    assert len(list(result.steps)) > 20
    assert result.payloads == payloads[:1]
    assert (arrays[0] == 1).all()
