"""Flower's own `SecAggPlusWorkflow` and `secaggplus_mod` in one process, with no Ray or transport.

Each line read runs one round and prints its CPU seconds. `benchmarks.secagg` starts it.
"""

import logging
import sys
import time

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.isolation import require_loopback_only

WEIGHT = 1000  # The workflow's default `max_weight`, which keeps the most precision.


class LocalGrid:
    """Hands each message straight to its node's mod."""

    def __init__(self, nodes: range, pool: np.ndarray) -> None:
        self.contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in nodes}
        self.pool = pool

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        return [self.deliver(message) for message in messages]

    def deliver(self, message: Message) -> Message:
        # The mod edits its configuration, which the workflow shares among the nodes.
        configs = {
            name: ConfigRecord(dict(r)) for name, r in message.content.config_records.items()
        }
        message.content = RecordDict({**message.content, **configs})
        return secaggplus_mod(message, self.contexts[message.metadata.dst_node_id], self.fit)

    def fit(self, message: Message, context: Context) -> Message:
        update = ndarrays_to_parameters([self.pool[context.node_id % 8]])
        result = FitRes(Status(Code.OK, ""), update, WEIGHT, {})
        return Message(compat.fitres_to_recorddict(result, keep_input=False), reply_to=message)


def run_round(clients: int, values: int, neighbours: int, threshold: int) -> float:
    pool = np.random.default_rng(0).standard_normal((8, values), np.float32)
    pool /= np.linalg.norm(pool, axis=1, keepdims=True)
    nodes = range(10, 10 + clients)
    grid, manager = LocalGrid(nodes, pool), SimpleClientManager()
    for node in nodes:
        manager.register(GridClientProxy(node, grid, 1))
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), client_manager=manager)
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    model = ndarrays_to_parameters([np.zeros(values, np.float32)])
    context.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(model, keep_input=True)

    started = time.process_time()
    SecAggPlusWorkflow(neighbours + 1, threshold)(grid, context)  # A node holds a share of its own.
    seconds = time.process_time() - started

    (mean,) = context.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    np.testing.assert_allclose(mean, pool[np.array(nodes) % 8].mean(axis=0), atol=1e-5, rtol=0)
    return seconds


if __name__ == "__main__":
    require_loopback_only()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    for _ in sys.stdin:
        print(run_round(*map(int, sys.argv[1:])), flush=True)
