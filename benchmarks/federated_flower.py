"""Flower's SecAgg+ for `benchmarks/federated.py`, which runs this in Flower's own environment.

It runs Flower's workflow and client mod with their defaults, in a server and three processes.
Pipes carry their messages in place of a SuperLink and SuperNodes, which spares Flower its polling
and its gRPC. For each line "BYTES ROUNDS" that it reads, it prints the seconds for one round.
"""

from __future__ import annotations

import logging
import multiprocessing
import sys
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity
from numpy.typing import NDArray

NODES = (1, 2, 3)
WEIGHT = 300  # Flower quantizes best when weights are near its `max_weight` of 1,000.


def numbers(node: int, nbytes: int) -> NDArray[np.float32]:
    return np.linspace(-node, node, nbytes // 4, dtype=np.float32)


def new_context(node: int) -> Any:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, node
    return Context(1, node, {}, RecordDict(), {})


def party(node: int, pipe: Connection) -> None:
    context, models = new_context(node), {}

    def train(message: Any, _: Any) -> Any:
        instructions = compat.recorddict_to_fitins(message.content, keep_input=False)
        [received] = parameters_to_ndarrays(instructions.parameters)
        if received.size not in models:
            models[received.size] = numbers(node, 4 * received.size)
        result = FitRes(
            Status(Code.OK, ""), ndarrays_to_parameters([models[received.size]]), WEIGHT, {}
        )
        return Message(compat.fitres_to_recorddict(result, keep_input=False), reply_to=message)

    while message := pipe.recv():
        pipe.send(secaggplus_mod(message, context, train))


class Pipes:
    """The one method of Flower's `Grid` that the workflow calls."""

    def __init__(self) -> None:
        self.by_node = {}
        for node in NODES:
            self.by_node[node], theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=party, args=(node, theirs), daemon=True).start()

    def send_and_receive(self, messages: Iterable[Any], timeout: float | None) -> list[Any]:
        pipes = []
        for message in messages:
            pipes.append(self.by_node[message.metadata.dst_node_id])
            pipes[-1].send(message)
        return [pipe.recv() for pipe in pipes]


def main() -> None:
    grid = Pipes()
    strategy = FedAvg(min_fit_clients=len(NODES), min_available_clients=len(NODES))
    context = LegacyContext(new_context(0), strategy=strategy)
    context.state.config_records[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    for node in NODES:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    workflow = SecAggPlusWorkflow(num_shares=len(NODES), reconstruction_threshold=2)
    for line in sys.stdin:
        nbytes, rounds = map(int, line.split())
        start = ndarrays_to_parameters([numbers(0, nbytes)])
        context.state.array_records[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(
            start, keep_input=False
        )
        started = time.perf_counter()
        for _ in range(rounds):
            workflow(grid, context)
        seconds = time.perf_counter() - started
        [average] = context.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
        np.testing.assert_allclose(average, numbers(2, nbytes), atol=1e-3)
        print(seconds / rounds, flush=True)


if __name__ == "__main__":
    main()
