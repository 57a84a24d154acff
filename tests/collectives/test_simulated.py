"""The real algorithms on a simulated network: their results, and how their costs grow."""

import functools
import math
import random

import pytest

from aiocomm._fast import Action
from aiocomm.collectives.algorithms.selection import Planner
from tests.collectives.virtual.bounds import NAMES, byte_bound, large_call, small_call
from tests.collectives.virtual.calls import ITEM_BYTES, REDUCTIONS, ROOTED, Call, World
from tests.collectives.virtual.choices import Insisting, candidates
from tests.collectives.virtual.job import simulate
from tests.collectives.virtual.memory import PlanError

MIB = 1 << 20


def worlds(usual, exhaustive):
    cases = [World.even(*shape) for shape in usual]
    cases += [pytest.param(World.even(*s), marks=pytest.mark.exhaustive) for s in exhaustive]
    return pytest.mark.parametrize("world", cases, ids=str)


def random_world(dice):
    counts = tuple(dice.choice([1, 1, 2, 3, 4]) for _ in range(dice.choice([1, 2, 2, 3, 5, 9])))
    if len(counts) == 1:
        counts = (dice.randint(1, 12),)
    elif dice.random() < 0.4:
        counts = counts[:1] * min(5, len(counts))
    return World(
        counts,
        is_dealt=dice.random() < 0.3,
        unshared=[index for index in range(len(counts)) if dice.random() < 0.4],
        is_crowded=dice.random() < 0.5,
        reproducible=dice.random() < 0.25,
    )


def random_call(dice, name, size):
    def nbytes():
        return int(2 ** dice.uniform(-1, 19.5)) * ITEM_BYTES

    is_reduction = name in REDUCTIONS
    return Call(
        name,
        nbytes(),
        root=dice.randrange(size) if name in ROOTED else 0,
        in_place=dice.random() < 0.4,
        is_half=is_reduction and dice.random() < 0.25,
        is_shared=is_reduction and dice.random() < 0.3,
    )._replace(
        **({} if is_reduction or dice.random() < 0.6 else {"ragged": [0, nbytes(), nbytes()]})
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seeds", [range(12), range(12, 80)], ids=["few", "many"])
@pytest.mark.sampled("few")
def test_every_candidate_is_right_on_any_placement(name, seeds):
    for seed in seeds:
        dice = random.Random(f"{name} {seed}")
        world = random_world(dice)
        call = random_call(dice, name, world.size)
        if call.ragged:
            call = call._replace(in_place=False)
        is_one_host = len(world.placement().hosts) == 1
        for wanted in [""] if is_one_host else [each.name for each in candidates(world, call)]:
            simulate(world, call, dice.random() < 0.5, functools.partial(Insisting, wanted))


@worlds([(8, 1), (8, 8), (100, 12), (128, 1)], [(300, 2), (1024, 128)])
@pytest.mark.parametrize("name", ["barrier", *NAMES])
def test_small_collectives_take_log_rounds_over_few_connections(world, name):
    figures, log = simulate(world, small_call(name, world.size)), math.log2(world.size)
    assert figures.rounds <= 1.5 * log
    assert figures.connections <= 4 * log
    assert figures.memory <= 8 * MIB


@worlds([(8, 1), (8, 8), (24, 4)], [(32, 1), (50, 6), (64, 64)])
@pytest.mark.parametrize("name", NAMES)
def test_large_collectives_move_little_more_than_the_bound(world, name):
    figures = simulate(world, large_call(name, world.size, 16 * MIB))
    assert figures.rank_bytes <= 1.1 * byte_bound(world, name, 16 * MIB)
    assert figures.memory <= 48 * MIB
    if name not in ("gather", "scatter", "alltoall"):
        assert figures.connections <= 5 * math.log2(world.size)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reproducible", [False, True])
def test_working_memory_does_not_grow_with_the_size(name, reproducible):
    world = World((2, 1), reproducible=reproducible)
    some, more = (simulate(world, large_call(name, 3, n * MIB)).memory for n in (48, 96))
    assert some == more


@worlds([(2, 2), (12, 2), (64, 32)], [(512, 128)])
def test_a_small_alltoall_crosses_the_network_within_three_round_trips(world):
    assert simulate(world, small_call("alltoall", world.size)).hops <= 6


@pytest.mark.parametrize(
    ("dropped", "machines", "complaint"),
    [
        (Action.SEND, 4, "deadlock"),
        (Action.WAIT, 4, "before its receive has been waited for"),
        (Action.FOLD, 4, "nothing has been written"),
        (Action.SYNC, 1, "nothing has been written"),
    ],
)
def test_the_simulation_notices_a_missing_step(dropped, machines, complaint):
    class Careless(Planner):
        def __call__(self, *arguments):
            plan = super().__call__(*arguments)
            if self.site.rank == 1:
                plan._steps.remove(next(step for step in plan._steps if step.action == dropped))
            return plan

    with pytest.raises(PlanError, match=complaint):
        simulate(World.even(4, machines), Call("allreduce", MIB), planner=Careless)
