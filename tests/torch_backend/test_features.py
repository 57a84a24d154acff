"""The parts of torch that need a backend to be one of the dispatcher's own."""

import copy
import functools
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.torch_backend.test_training import network, train

pytestmark = pytest.mark.timeout(300)


def compiled_ddp(rank, size):
    model = torch.compile(DistributedDataParallel(network(rank)), backend="aot_eager")
    return train(model, rank, steps=3).tolist()


def builtin_hooks(rank, size):
    results = []
    for hook in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
        model = DistributedDataParallel(network(rank))
        model._register_builtin_comm_hook(hook)
        results.append(train(model, rank).tolist())
    return results


def functional_collectives(rank, size):
    import torch.distributed._functional_collectives as functional

    def work(x):
        group = dist.group.WORLD
        total = functional.all_reduce(x, "sum", group)
        gathered = functional.all_gather_tensor(x, 0, group)
        part = functional.reduce_scatter_tensor(gathered, "sum", 0, group)
        traded = functional.all_to_all_single(x, None, None, group)
        return total + part + 10 * traded + functional.broadcast(x, 1, group)

    x = torch.arange(4.0) + rank
    return work(x).tolist(), torch.compile(work, backend="aot_eager", fullgraph=True)(x).tolist()


def tensor_parallel(rank, size):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

    mesh = dist.init_device_mesh("cpu", (1, size), mesh_dim_names=("data", "model"))["model"]
    uneven = distribute_tensor(torch.arange(15.0).reshape(5, 3), mesh, [Shard(0)])
    moved = uneven.redistribute(mesh, [Shard(1)]).sum(1).redistribute(mesh, [Replicate()])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh, plan)(torch.ones(3, 4)).sum().backward()
    return moved.to_local().tolist(), model[0].weight.grad.full_tensor().tolist()


def pipeline(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(rank)
    layer = nn.Linear(4, 4)
    stage = PipelineStage(layer, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(torch.ones(8, 4)) if rank == 0 else schedule.step(target=torch.zeros(8, 4))
    return layer.weight.grad.tolist()


def checkpoints(rank, size):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as helpers
    from torch.distributed.fsdp import fully_shard

    def sharded(seed):
        return fully_shard(network(seed), mesh=dist.init_device_mesh("cpu", (size,)))

    saved, loaded, broadcast = sharded(0), sharded(1), sharded(2)
    dcp.async_save(helpers.get_model_state_dict(saved), checkpoint_id="checkpoint").result()
    dcp.load(state := helpers.get_model_state_dict(loaded), checkpoint_id="checkpoint")
    helpers.set_model_state_dict(loaded, state)
    whole = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state = helpers.get_model_state_dict(loaded, options=whole)
    helpers.set_model_state_dict(broadcast, copy.copy(state) if rank == 0 else {}, options=whole)
    trained = [train(model, rank, steps=1).tolist() for model in (saved, broadcast)]
    assert trained[0] == trained[1]
    return trained[0]


def short_forms(rank, size):
    group, seen = dist.group.WORLD, []
    one, two = torch.tensor([1.0 + rank]), [torch.zeros(1), torch.zeros(1)]
    for call in [
        lambda: group.allgather(two, one),
        lambda: group.allreduce([one], op=dist.ReduceOp.PRODUCT),
        lambda: group.scatter(one, two if rank == 0 else [], 0),
        lambda: group.gather(two if rank == 1 else [], 3 * one, 1),
        lambda: group.broadcast(one, 1),
        lambda: group.allreduce(one),
        lambda: group.barrier(),
    ]:
        call().wait()
        seen.append(torch.cat([one, *two]).tolist())
    group.monitored_barrier(timedelta(seconds=60))
    return seen


def tools(rank, size):
    from torch.distributed.tensor.debug import CommDebugMode

    with torch.profiler.profile() as profile, CommDebugMode() as mode:
        dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    names = {event.name.replace(dist.get_backend(), "") for event in profile.events()}
    assert {"c10d::allreduce_", ":all_reduce", ":broadcast"} <= names
    assert dist.group.WORLD._get_sequence_number_for_group() >= 2
    return mode.get_total_counts()


def gathering_into_one_tensor(rank, size):
    dist.gather_single(torch.full((2,), rank), out := torch.zeros(4).long() if rank else None, 1)
    return out.tolist() if rank else None


@pytest.mark.parametrize(
    "body",
    [
        compiled_ddp,
        builtin_hooks,
        functional_collectives,
        tensor_parallel,
        pipeline,
        checkpoints,
        short_forms,
        tools,
    ],
)
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "no_compiler"])
def test_it_gives_what_gloo_gives(run_ranks, body, compiled):
    if not compiled and (torch.__version__ < (2, 14) or body in (builtin_hooks, tools)):
        pytest.skip("this torch does not let a backend in Python do that")
    assert run_ranks(body, 2, compiled=compiled) == run_ranks(body, 2, "gloo")


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="it came with torch 2.14")
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "no_compiler"])
def test_ranks_can_gather_into_one_tensor(run_ranks, compiled):
    assert run_ranks(gathering_into_one_tensor, 2, compiled=compiled) == [None, [0, 0, 1, 1]]


def splits(rank, size):
    parts = [[0, 2], [1]]
    if torch.__version__ >= (2, 16):
        group = dist.split_group(split_ranks=parts)
    else:  # `dist.split_group` demands a GPU there.
        group = dist.group.WORLD.split_group(parts[rank % 2], group_name=f"part {rank % 2}")
    group.allreduce(x := torch.tensor([rank + 1])).wait()
    return group.rank(), x.item()


def test_a_group_can_be_split(run_ranks):
    assert run_ranks(splits) == [(0, 4), (0, 2), (1, 4)]


def sums(rank, size):
    dist.all_reduce(x := torch.ones(1))
    dist.all_gather_object(ranks := [None] * size, rank)
    dist.barrier()
    return x.item(), ranks, sorted(device.type for device in dist.group.WORLD._device_types)


def test_it_can_serve_the_cpu_beside_another_backend_for_gpus(run_ranks):
    # Gloo stands in for NCCL, which cannot start without a GPU.
    assert run_ranks(sums, 2, "cpu:aiocomm,cuda:gloo") == [(2, [0, 1], ["cpu", "cuda"])] * 2


def shortens_its_timeout(rank, size):
    x = torch.ones(1)
    if rank == 1:
        return dist.recv(x, 0)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.05))
    with pytest.raises(dist.DistBackendError, match="rank 1 never entered"):
        dist.all_reduce(x)
    return dist.send(x, 1)


def test_the_timeout_can_be_changed(run_ranks):
    assert run_ranks(shortens_its_timeout, 2, timeout=1000) == [None, 0]


def profile_a_receive(finds_it_over, rank, size):
    if rank == 1:
        for _ in range(2):
            dist.barrier()
            dist.send(torch.ones(2), 0)
        return None
    # This keeps the thread that completes futures busy.
    may_go_on = threading.Event()
    dist.irecv(torch.zeros(2), 1).get_future().then(lambda _: may_go_on.wait())
    dist.barrier()
    with torch.profiler.profile() as profile:
        work = dist.irecv(torch.zeros(2), 1)
        dist.barrier()
        while not getattr(work, finds_it_over)():
            time.sleep(0.001)
        with torch.profiler.record_function("afterwards"):
            may_go_on.set()
        work.get_future().wait()
    times = {event.name: event.time_range for event in profile.events()}
    return times["afterwards"].start - times["aiocomm:recv"].end


@pytest.mark.parametrize("finds_it_over", ["wait", "is_completed", "result"])
def test_the_profiler_hears_of_an_end_before_the_caller_can_stop_it(run_ranks, finds_it_over):
    assert run_ranks(functools.partial(profile_a_receive, finds_it_over), size=2)[0] >= 0
