"""Runs on Ray for test_cluster.py, which starts this in a network namespace. Prints the facts."""

import json
import os
import signal
import socket
import sys
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import torch
from manual.reader import Reader
from torch import nn
from toys import blobs, flat, round_log

import hushfed
from benchmarks.isolation import require_loopback_only
from benchmarks.workloads import WORKLOADS
from hushfed.simulation.cluster.environment import variables

FACTORY = """
import torch
from beside import squash

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)

    def forward(self, x):
        return self.last(squash(self.first(x)))

def build():
    return Net()

def loss(output, target):
    return torch.nn.functional.cross_entropy(output, target, label_smoothing=0.1)
"""
SIZES = [1 + 7 * i % 11 for i in range(24)]
DRIVER = os.getpid()


class Fragile(nn.Linear):
    """In a worker, at its `after`-th batch, does what a file in the folder `orders` names."""

    after, batches = 30, 0

    def __init__(self, orders):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.orders = orders

    def forward(self, x):
        if os.getpid() != DRIVER:
            Fragile.batches += 1
            self.obey()
        return super().forward(x)

    def obey(self):
        if (self.orders / "raise").exists():
            raise ValueError("a fault in the model")
        if (self.orders / "always-die").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if Fragile.batches >= self.after and "SECOND_NODE" in os.environ:
            with suppress(FileNotFoundError):
                (self.orders / "die").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            with suppress(FileNotFoundError):
                (self.orders / "die-with-node").unlink()
                os.kill(os.getppid(), signal.SIGKILL)  # The raylet that this script started.
                os.kill(os.getpid(), signal.SIGKILL)


def simulate(out, model=None, resume=False, sections=None, **run):
    spec = {
        "seed": 3,
        "training": {"rounds": 5, "cohort": 16, "batch_size": 3, "lr": 0.2},
        "aggregation": {"clip": 0.3},
        "privacy": {"epsilon": 1000.0, "delta": 1e-3, "noise_multiplier": 1.0},
        "population": {"dropout": 0.1},
        "run": run,
        **(sections or {}),
    }
    data = hushfed.Federation.from_tensors(**blobs(len(SIZES), SIZES))
    try:
        result = hushfed.simulate(spec, model, data, out=out, resume=resume)
    except hushfed.HushfedError as error:
        return {"error": str(error)}
    counts = [[line[key] for key in ("included", "clipped")] for line in round_log(Path(out))]
    epsilon = result.summary["privacy"]["epsilon"]
    return {"weights": flat(result.model).tolist(), "counts": counts, "epsilon": epsilon}


def traces():
    handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
    others = [p.cmdline() for p in neighbours()]
    files = sorted(path.name for path in Path.home().iterdir())
    return {"variables": dict(os.environ), "handlers": handlers, "others": others, "files": files}


def neighbours():
    """The processes in this network namespace, orphans too, but for this one and its parents."""
    here, own = Path("/proc/self/ns/net").readlink(), psutil.Process()
    for process in set(psutil.process_iter()) - {own, *own.parents()}:
        with suppress(OSError):
            if Path(f"/proc/{process.pid}/ns/net").readlink() == here:
                yield process


def private():
    """No address, with only the product's own settings."""
    Path("code").mkdir()
    Path("code/net.py").write_text(FACTORY)
    Path("code/beside.py").write_text("def squash(x):\n    return x.tanh()\n")
    model = {"model": {"factory": "code/net.py:build", "loss": "code/net.py:loss"}}
    local = simulate("local", sections=model)
    Path("code/beside.py").unlink()  # Only this process has it now.
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        port = decoy.getsockname()[1]
        os.environ["RAY_ADDRESS"] = os.environ["RAY_REDIS_ADDRESS"] = f"127.0.0.1:{port}"
        before = traces()
        found = simulate("ray", sections=model, backend="ray", threads=2)
        return {"local": local, "ray": found, "before": before, "after": traces(), "decoy": port}


@contextmanager
def two_nodes():
    """The head is hushfed's own, since one from `ray start` reports that its reports are off."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from hushfed.simulation.cluster.local import local_ray

    with local_ray(1) as address:
        settings = RayParams(gcs_address=address, num_cpus=1, num_gpus=0, resources={"TPU": 0})
        with variables({"SECOND_NODE": "1", "RAY_OVERRIDE_NODE_ID_FOR_TESTING": "01".zfill(56)}):
            node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
        try:
            yield address
        finally:
            node.kill_all_processes(check_alive=False, wait=True)


def cluster():
    import ray

    from hushfed.simulation.cluster import crew, driver, tree

    tree.FAN_OUT = 1  # The second node sorts first, so the other one's sums pass through it.
    crew.SETTLE_SECONDS = 120  # Each run must get both nodes, however slow the machine.
    orders = Path("orders").absolute()
    orders.mkdir()

    def run(out, order=None, **settings):
        if order:
            (orders / order).touch()
        found = simulate(out, Fragile(orders), engine="loop", **{"backend": "ray", **settings})
        found["unused"] = [path.name for path in orders.iterdir()]
        for path in orders.iterdir():
            path.unlink()
        return found

    facts = {"local": run("local", backend="local")}
    with two_nodes() as address:
        with redirect_stdout(sys.stderr):  # Where Ray prints is up to whoever called `init`.
            ray.init(address, log_to_driver=False)
            facts["worker-killed"] = run("worker-killed", "die")
            facts["raised"] = run("resumed", "raise", threads=1)
            facts["left-running"] = ray.is_initialized() and ray.get(ray.put(True))
            ray.shutdown()
        facts["node-killed"] = run("node-killed", "die-with-node", address=address)
        facts["disconnected"] = not ray.is_initialized()
        with redirect_stdout(sys.stderr), ray.init(address, log_to_driver=False):
            facts["benchmark"] = benchmark()
        driver.TRIES = 2  # Each try starts a process.
        facts["gave-up"] = run("resumed", "always-die", address=address, resume=True)
    facts["resumed"] = run("resumed", backend="local", resume=True)
    return facts


def refused():
    facts = {}
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = {
            "closed": f"127.0.0.1:{closed.getsockname()[1]}",
            "not-ray": f"127.0.0.1:{silent.getsockname()[1]}",
            "client": f"ray://127.0.0.1:{closed.getsockname()[1]}",
            "auto": "auto",
        }
        for case, address in addresses.items():
            facts[case] = simulate(case, backend="ray", address=address)
    return facts


def guide():
    Reader().follow("docs/guides/cluster.md")
    return json.loads(Path("runs/ray/summary.json").read_text())


def benchmark():
    from benchmarks.cluster import measure  # The other scenes must not begin with Ray imported.

    small = replace(WORKLOADS["tiny-clients"], population=40, cohort=20, rounds=2)
    return asdict(measure(small, Path.cwd()))


if __name__ == "__main__":
    require_loopback_only()
    scenes = {scene.__name__: scene for scene in (private, cluster, refused, guide)}
    print(json.dumps(scenes[sys.argv[1]]()))
