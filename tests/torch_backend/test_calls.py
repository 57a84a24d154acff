"""Each of torch.distributed's calls, in three processes."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import aiocomm
from aiocomm.torch import compiled as cpp_layer
from aiocomm.torch.operations import Operations


def values(rank, count, dtype=torch.float32):
    return ((torch.arange(count) * 7 + rank * 3) % 5 + 1).to(dtype)


def all_operations():
    return [each for each in gc.get_objects() if type(each) is Operations]


def finish(work):
    assert work is None or (work.wait() and work.is_completed())


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def reductions(rank, size):
    ops = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}
    for dtype in torch.float32, torch.int64, torch.uint8, torch.bfloat16, torch.float16:
        for name, reduce in ops.items():
            x = values(rank, 1000, dtype)
            dist.all_reduce(x, getattr(dist.ReduceOp, name))
            same(x, reduce(torch.stack([values(r, 1000) for r in range(size)]), 0).to(dtype))
    for x, op, expected in [
        (torch.tensor(float(rank)), dist.ReduceOp.AVG, 1.0),
        (torch.tensor([1 << rank]), dist.ReduceOp.BOR, [7]),
        (torch.tensor([1j * rank]), dist.ReduceOp.SUM, [3j]),
        (torch.tensor([rank == 1]), dist.ReduceOp.MAX, [True]),
        (torch.empty(0), dist.ReduceOp.SUM, []),
    ]:
        dist.all_reduce(x, op)
        assert x.tolist() == expected
    grid = torch.ones(4, 6, requires_grad=True)
    dist.all_reduce(grid[:, ::2])
    assert grid.tolist() == [[3, 1] * 3] * 4
    grid.untyped_storage().resize_(0)  # as FSDP does, and `Tensor.numpy()` would forbid


def averages_of_integers(rank, size):
    def mine(dtype=torch.int64):
        return torch.tensor([4 + 2 * rank, rank == 0, -4 * (rank == 0)]).to(dtype)

    average = dist.ReduceOp.AVG
    for dtype, async_op in (torch.int64, False), (torch.int8, True):
        finish(dist.all_reduce(x := mine(dtype), average, async_op=async_op))
        assert (x.tolist(), x.dtype) == ([6, 0, -1], dtype)
    dist.reduce(x := mine(), 1, average)
    assert x.tolist() == ([6, 0, -1] if rank == 1 else mine().tolist())
    for whole, call in (
        (mine(), dist.reduce_scatter_single),
        ([*mine().chunk(3)], dist.reduce_scatter),
    ):
        call(x := torch.zeros(1, dtype=torch.int64), whole, average)
        assert x.item() == [6, 0, -1][rank]


def sparse_tensors(rank, size):
    with torch.inference_mode():
        counts = torch.tensor([1.0, 0, rank]).bfloat16().to_sparse()
        if rank == 0:
            dist.recv(torch.ones(1), 1)
        work = dist.all_reduce(counts, async_op=True)
        future = work.get_future()  # The group's own thread will now finish it.
        if rank == 1:
            dist.send(torch.ones(1), 0)
        future.wait()
        assert counts.to_dense().tolist() == [3, 0, 3]
    for odd in (
        torch.ones(2, 3).to_sparse(),
        torch.ones(2, 2).to_sparse(1),
        torch.eye(2).long().to_sparse(),
    ):
        with pytest.raises(dist.DistBackendError, match=r"MismatchError.*rank 2 passed"):
            dist.all_reduce(odd if rank == 2 else torch.ones(2, 2).to_sparse())


def every_collective(rank, size):
    for count, async_op in [(2, False), (2, True), (300_000, False), (300_000, True)]:
        parts = [values(r, count) for r in range(size)]
        wholes = [values(r, count * size) for r in range(size)]
        mine = [whole.chunk(size)[rank] for whole in wholes]
        one, many, flat = (
            torch.empty(count),
            list(torch.empty(size, count)),
            torch.empty(size * count),
        )
        how = {"async_op": async_op}

        finish(dist.all_reduce(x := parts[rank].clone(), **how))
        same(x, sum(parts))
        finish(dist.reduce(x := parts[rank].clone(), 1, **how))
        same(x, sum(parts) if rank == 1 else parts[rank])
        finish(dist.broadcast(x := parts[rank].clone(), 2, **how))
        same(x, parts[2])
        finish(dist.all_gather(many, parts[rank], **how))
        same(many, parts)
        finish(dist.all_gather_single(flat, parts[rank], **how))
        same(flat, torch.cat(parts))
        finish(dist.gather(-parts[rank], many if rank == 1 else None, 1, **how))
        same(many, [-part for part in parts] if rank == 1 else parts)
        finish(dist.scatter(one, parts if rank == 2 else None, 2, **how))
        same(one, parts[rank])
        finish(dist.reduce_scatter(one, list(wholes[rank].chunk(size)), **how))
        same(one, sum(mine))
        finish(dist.reduce_scatter_single(one.zero_(), wholes[rank], **how))
        same(one, sum(mine))
        finish(dist.all_to_all(many, list(wholes[rank].chunk(size)), **how))
        same(many, mine)
        finish(dist.all_to_all_single(flat, wholes[rank], **how))
        same(flat, torch.cat(mine))
        finish(dist.barrier(**how))


def uneven_and_batched(rank, size):
    out = torch.empty(sum(range(size)), 2)
    dist.all_to_all_single(out, torch.full((rank * size, 2), 1.0 * rank), [0, 1, 2], [rank] * size)
    assert out[:, 0].tolist() == [1, 2, 2]
    batch = [torch.ones(3), torch.ones(2, dtype=torch.int32)]
    with dist._coalescing_manager():
        for tensor in batch:
            dist.all_reduce(tensor)
    assert [tensor.tolist() for tensor in batch] == [[3] * 3, [3] * 2]
    sparse = torch.diag(torch.tensor([1.0 * rank, 0, rank == 2])).to_sparse(1)
    dist.all_reduce(sparse)
    same(sparse.to_dense(), torch.diag(torch.tensor([3.0, 0, 1])))


def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    for count in 1, 2_000_000:
        x = torch.empty(count)
        send = dist.P2POp(dist.isend, values(rank, count), after)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, x, before)]):
            work.wait()
        same(x, values(before, count))
    x = torch.zeros(1)
    if rank:
        dist.send(x + rank, 0, tag=5)
    else:
        assert {(dist.recv(x, tag=5), x.item()) for _ in range(2)} == {(1, 1), (2, 2)}


def objects_and_subgroups(rank, size):
    found = [None] * size
    dist.all_gather_object(found, {"rank": {rank}})
    assert found == [{"rank": {r}} for r in range(size)]
    dist.broadcast_object_list(box := [range(rank)], 2)
    assert box == [range(2)]
    dist.scatter_object_list(box, ["a", "bb", "ccc"], 1)
    assert len(box[0]) == rank + 1
    outer, alone = dist.new_group([0, 2]), dist.new_group([1])
    dist.all_reduce(x := torch.tensor([rank + 1]), group=alone if rank == 1 else outer)
    assert x.item() == (2 if rank == 1 else 4)
    assert dist.get_backend() == "aiocomm"
    # Only a group that torch has not made itself can bear the name.
    has_own_group = cpp_layer.load() or torch.__version__ < (2, 14)
    assert dist.group.WORLD.name() == ("aiocomm" if has_own_group else "custom")


def progress_without_a_caller(rank, size):
    x, is_done = values(rank, 5_000_000), threading.Event()
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        work.get_future().add_done_callback(lambda _: is_done.set())
        is_done.wait()
    elif rank == 1:
        expected = sum(values(r, 5_000_000)[-1] for r in range(size))
        while x[-1] != expected:
            is_done.wait(0.001)
    assert work.get_future().wait()[0] is x


def callbacks_that_call_back(rank, size):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def pass_on(future):
        receive = dist.irecv(x := torch.zeros(1), (rank - 1) % size)
        dist.send(torch.ones(1), (rank + 1) % size)
        return receive.wait() and x

    assert dist.all_reduce(torch.ones(1_000_000), async_op=True).get_future().then(pass_on).wait()
    for _ in range(20):
        first = dist.all_reduce(torch.ones(100_000), async_op=True)
        assert first.get_future().then(again).wait()[0] == 9


def inside_a_loop_and_beside_a_fork(rank, size):
    async def main():
        loop = asyncio.get_running_loop()
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 3 and asyncio.get_running_loop() is loop

    if (child := os.fork()) == 0:
        try:
            dist.barrier()
        except aiocomm.StateError:
            os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    asyncio.run(main())


def mistakes(rank, size):
    for error, phrase, call in [
        (ValueError, "one a rank", lambda: dist.all_gather([torch.ones(1)], torch.ones(1))),
        (ValueError, "evenly", lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4))),
        (ValueError, "3 times", lambda: dist.reduce_scatter_single(torch.ones(2), torch.ones(4))),
    ]:
        with pytest.raises(error, match=phrase):
            call()
    with pytest.raises(dist.DistBackendError, match="no message passed"):
        dist.irecv(torch.ones(1), (rank + 1) % size).wait(timedelta(seconds=0.01))
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="MismatchError"):
        dist.all_reduce(torch.ones(rank + 1))


def a_second_group_after_the_first(rank, size):
    store, group = dist.distributed_c10d._get_default_store(), dist.group.WORLD
    dist.destroy_process_group()
    with pytest.raises(aiocomm.StateError, match="destroyed"):
        group.barrier()
    for _ in range(2):
        dist.init_process_group("aiocomm", store=store, rank=rank, world_size=size)
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "body",
    [
        reductions,
        averages_of_integers,
        sparse_tensors,
        every_collective,
        uneven_and_batched,
        messages,
        objects_and_subgroups,
        progress_without_a_caller,
        callbacks_that_call_back,
        inside_a_loop_and_beside_a_fork,
        mistakes,
        a_second_group_after_the_first,
    ],
)
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "no_compiler"])
def test_every_rank_passes(run_ranks, body, compiled):
    assert run_ranks(body, compiled=compiled) == [None] * 3


def moves_tensors_that_are_its_own_again(rank, size):
    x = torch.ones(300_000)
    if rank == 0:
        works = [dist.isend(x, 1), dist.broadcast(x, 0, async_op=True)]
        x.resize_(3_000_000)
        return [work.wait() for work in works]
    work = dist.irecv(x, 0)
    while not work.is_completed():
        pass
    x.resize_(3_000_000)
    finish(work)
    finish(dist.broadcast(y := torch.zeros(300_000), 0, async_op=True))
    return y.sum().item()


def test_a_tensor_may_move_if_it_is_only_read_or_its_work_is_over(run_ranks):
    assert run_ranks(moves_tensors_that_are_its_own_again, 2) == [[True, True], 300_000]


def interrupted_again_and_again(rank, size):
    def interrupt(*_):
        with contextlib.suppress(aiocomm.StateError):
            dist.barrier()
        raise KeyboardInterrupt

    [shared] = [each._driver.shared for each in all_operations()]
    signal.signal(signal.SIGALRM, interrupt)
    for attempt in range(300):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + attempt))
            while True:
                shared.borrow(int)
    dist.barrier()


def test_ctrl_c_and_signal_handlers_leave_the_group_usable(run_ranks):
    assert run_ranks(interrupted_again_and_again, 1) == [None]


def over_tcp(rank, size):
    os.environ.update(AIOCOMM_SHARED_MEMORY="no", PYTHONASYNCIODEBUG="1")
    dist.distributed_c10d._update_default_pg(dist.new_group())
    every_collective(rank, size)
    messages(rank, size)
    return all(each._comm.worker.get_option("shared_memory") for each in all_operations())


def test_options_come_from_the_environment(run_ranks):
    assert run_ranks(over_tcp) == [False] * 3


def one_dies(rank, size):
    dist.barrier()
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        dist.recv(torch.ones(1), 2)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.send(torch.ones(1), 1)
    with pytest.raises(dist.DistBackendError) as raised:
        dist.all_reduce(torch.ones(1))
    return raised.value.__cause__.rank


def test_a_killed_rank_raises_on_the_others(run_ranks):
    assert run_ranks(one_dies) == [1, "died", 1]


def one_stays_away(rank, size):
    x = torch.ones(1)
    if rank == 1:
        return dist.recv(x, 0)
    with pytest.raises(dist.DistBackendError, match="rank 1 never entered"):
        dist.barrier(timeout=timedelta(seconds=0.05))
    return dist.send(x, 1)


def test_a_barriers_own_timeout_names_the_absent_rank(run_ranks):
    assert run_ranks(one_stays_away, 2) == [None, 0]
