"""The parts of the Ray backend that run without starting Ray."""

import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import blobs, flat

import hushfed
from hushfed.data.clients import Block, Groups
from hushfed.simulation.cluster.environment import variables

ray = pytest.importorskip("ray", reason="the `ray` extra is not installed")

from hushfed.simulation.cluster import crew, driver, messages, tree, worker  # noqa: E402

SIZES = [1 + 5 * i % 9 for i in range(60)]


def simulate(model=None, **run):
    spec = {
        "seed": 1,
        "training": {"rounds": 2, "cohort": 40, "batch_size": 2},
        "aggregation": {"clip": 0.2},
        "run": run,
    }
    return hushfed.simulate(spec, model, hushfed.Federation.from_tensors(**blobs(60, SIZES)))


def network(frozen=False):
    torch.manual_seed(0)
    first = nn.Linear(4, 32).requires_grad_(not frozen)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(32, 3))


class Room:
    """Stands in for Ray: real workers in this process, of which `fails` picks calls to kill."""

    def __init__(self, monkeypatch, nodes, fails=lambda number, method: False):
        self.fails, self.actors, self.shipped = fails, [], []
        fake = SimpleNamespace(
            put=lambda value: value,
            get=self.get,
            wait=lambda *_, **__: None,
            kill=lambda actor: setattr(actor, "dead", True),
            remote=lambda _: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=self.hire)),
        )
        seats = [crew.Seat(f"{node:056x}", 1) for node in range(1, nodes + 1) for _ in range(2)]
        monkeypatch.setattr(crew, "ray", fake)
        monkeypatch.setattr(tree, "ray", fake)
        monkeypatch.setattr(driver, "free_seats", lambda _: seats)
        monkeypatch.setattr(driver, "session", lambda *_: variables())
        monkeypatch.setattr(worker, "own_torch_settings", variables)

    def hire(self):
        actor = SimpleNamespace(dead=False, number=len(self.actors), worker=worker.Worker())
        for name in ("start", "load", "settle", "lead", "train", "ping"):
            call = SimpleNamespace(remote=lambda *args, name=name: self.call(actor, name, args))
            setattr(actor, name, call)
        self.actors.append(actor)
        return actor

    def call(self, actor, method, arguments):
        actor.dead = actor.dead or self.fails(actor.number, method)
        if not actor.dead:
            self.shipped += arguments[0].tolist() if method == "load" else []
            result = getattr(actor.worker, method)(*arguments)
            # By now the workers below it have trained too.
            actor.dead = method == "train" and self.fails(actor.number, "answer")
        return ray.exceptions.RayActorError() if actor.dead else result

    def get(self, result, timeout=None):
        if isinstance(result, Exception):
            raise result
        return result


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("engine", ["auto", "factored", "fused", "batched", "loop"])
def test_many_nodes_give_the_local_result_from_rows_sent_once(monkeypatch, engine, frozen):
    room = Room(monkeypatch, nodes=9)
    found = simulate(network(frozen), backend="ray", engine=engine)
    local = simulate(network(frozen), engine=engine)
    torch.testing.assert_close(flat(found.model), flat(local.model))
    assert sorted(room.shipped) == list(range(60))
    assert all(actor.dead for actor in room.actors)


@pytest.mark.parametrize("replaced", [True, False])
@pytest.mark.parametrize("during", ["start", "load", "settle", "lead", "train", "answer"])
def test_a_lost_workers_clients_count_once(monkeypatch, caplog, during, replaced):
    def fails(number, method):
        return (number in (0, 5, 8) and method == during) or (number >= 10 and not replaced)

    Room(monkeypatch, nodes=5, fails=fails)
    found, local = simulate(network(), backend="ray"), simulate(network())
    assert "A Ray worker was lost" in caplog.text
    torch.testing.assert_close(flat(found.model), flat(local.model))


def test_a_cluster_that_loses_every_node_gives_one_error(monkeypatch):
    Room(monkeypatch, nodes=1, fails=lambda number, method: number >= 2 or method == "train")
    with pytest.raises(hushfed.RunError, match=r"No Ray worker is left.*resume=True"):
        simulate(backend="ray")


def test_on_100_nodes_nobody_talks_to_more_than_four_others():
    nodes = {number: f"node-{number % 100}" for number in range(400)}
    children = tree.arrange(nodes, {number: number for number in nodes})
    reached = [w for branch in children[tree.DRIVER].branches for w in branch.workers]
    assert sorted(reached) == list(nodes)
    crossings = [
        [nodes[b.actor] for b in below.branches if nodes[b.actor] != nodes.get(parent)]
        for parent, below in children.items()
    ]
    assert max(map(len, crossings)) == 4
    assert sum(map(len, crossings)) == 100  # The parameters enter each node once.


def test_seats_fill_the_free_cores_of_each_node(monkeypatch):
    free = {"a": {"CPU": 10.0}, "b": {}, "c": {"CPU": 1.5}}
    monkeypatch.setattr(
        crew, "ray", SimpleNamespace(cluster_resources=dict, available_resources=dict)
    )
    monkeypatch.setattr(crew, "available_resources_per_node", lambda: free)
    assert [seat.threads for seat in crew.free_seats(None)] == [3, 3, 4, 1]
    assert crew.free_seats(2) == [crew.Seat("a", 2), crew.Seat("c", 1)]


def test_slices_are_bounded_and_a_share_gives_their_rows_back(monkeypatch):
    monkeypatch.setattr(messages, "SLICE_BYTES", 10 * 24)
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.repeat(np.arange(60), [25, *SIZES[1:]]))
    x = rng.normal(size=(len(owners), 2))
    clients, share = Block(x, owners, Groups.by_code(owners, 60)), worker.Share()
    for members in (np.arange(30, 60), np.arange(0, 20)):
        for numbers, block in messages.slices(clients, members):
            assert len(block.x) == block.sizes.sum() <= (25 if numbers[0] == 0 else 10)
            share.add(numbers, block)
        share.settle()
    wanted = np.array([59, 0, 31, 19])
    found, expected = share.select(wanted), clients.select(wanted)
    assert np.array_equal(found.x[found.groups.rows()], x[expected.groups.rows()])
    assert np.array_equal(found.y[found.groups.rows()], np.repeat(wanted, expected.sizes))


def test_a_class_reaches_a_process_that_lacks_its_file(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("class Mine:\n    answer = 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    code = messages.pack_code(__import__("only_here").Mine())
    del sys.modules["only_here"]
    (tmp_path / "only_here.py").unlink()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).answer)"
    found = subprocess.run([sys.executable, "-c", script], input=code, capture_output=True)
    assert found.stdout.strip() == b"42"
    assert pickle.loads(code).answer == 42
    assert not ray.cloudpickle.list_registry_pickle_by_value()


def test_a_model_that_cannot_be_pickled_is_refused():
    with pytest.raises(hushfed.ModelError, match="cannot be sent to Ray's workers"):
        messages.pack_code(threading.Lock())


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(hushfed.InputError, match=r"hushfed\[ray\]"):
        simulate(backend="ray")


def test_variables_are_put_back(monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    before = dict(os.environ)
    with variables({"KEPT": None, "GIVEN": "2"}):
        os.environ["STRAY"] = "3"
        assert "KEPT" not in os.environ and os.environ["GIVEN"] == "2"
    assert dict(os.environ) == before
