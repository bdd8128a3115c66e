"""A coordinator and its clients as threads of the test, over TLS on loopback."""

import json
import math
import os
import subprocess
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from http.client import HTTPSConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
import safetensors.numpy
from scipy.optimize import brentq
from scipy.stats import norm
from toys import blobs, round_log

import hushfed
from hushfed.deployment.client import api
from hushfed.deployment.client.link import Link
from hushfed.deployment.coordinator import api as coordinator
from hushfed.deployment.coordinator import enrolment
from hushfed.deployment.coordinator.registry import Member, Registry
from hushfed.deployment.coordinator.server import ListenAddress
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import parse_address, read_invitation
from hushfed.deployment.tls import client_context
from hushfed.runs.folder import RunFolder, digest
from hushfed.runs.ledger import read_chain
from hushfed.simulation.api import train_in
from hushfed.spec.loading import dump_spec

WAIT = 180
SPEC = {
    "name": "trial",
    "purpose": "Sort made-up points",
    "authorization": "Nobody's data",
    "seed": 3,
    "data": {
        "task": "classification",
        "arrays": {"shape": [4]},
        "encoding": {"source": "public", "classes": [0, 1, 2]},
    },
    "training": {"rounds": 3, "batch_size": 4},
    "run": {"engine": "loop", "threads": 1},
}
CENTRAL = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 2.0, "aggregation.clip": 0.1}
LOCAL = CENTRAL | {"privacy.trust": "local"}
SECURE = {"secure_aggregation.max_dropout": 0.34}
DISTRIBUTED = CENTRAL | SECURE | {"privacy.trust": "distributed"}
CHECK_IN = {"training.sampling": "check-in", "training.cohort": 3, "deployment.pace_seconds": 0.1}
HELPER = CHECK_IN | CENTRAL | {"secure_aggregation.protocol": "helper"}


def in_thread(function, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + WAIT
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def weights(folder):
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    return np.concatenate([stored[name].ravel() for name in sorted(stored)])


def gaussian_epsilon(mu, delta=1e-5):
    def excess(e):
        return norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - delta

    return brentq(excess, 0, 100)


class Rig:
    def __init__(self, root, settings=None, clients=3, rows=None, rehearsal=True):
        self.root, self.out, self.rehearsal = root, root / "run", rehearsal
        self.federation = self.helper = None
        self.names = [str(number) for number in range(clients)]
        arrays = blobs(clients, rows or [6 + number for number in range(clients)])
        np.savez(root / "all.npz", **arrays)
        for name in self.names:
            own = arrays["client"] == int(name)
            np.savez(root / f"{name}.npz", x=arrays["x"][own], y=arrays["y"][own])
        self.spec = hushfed.load_spec(SPEC, {"population.size": clients} | (settings or {}))

    def invitation(self, name):
        return self.root / f"{name}.invite"

    def state(self, name):
        return self.root / f"{name}.invite.state"

    def enrol(self, *names, unit=None, segment=None, **where):
        names = names or self.names[::-1]  # The order must not matter.
        files = {self.invitation(name): Member(name, unit, segment) for name in names}
        with closing(Registry(self.federation or self.out)) as registry:
            enrolment.enrol(registry, files, **where)
        return self

    def serve(self, wait_for=None, observe=None, stay=None, **listen):
        listen, folder = ListenAddress(**listen), RunFolder(self.out)
        options = {"wait_for": wait_for, "rehearsal": self.rehearsal, "observe": observe}
        options |= {"federation": self.federation, "stay": stay, "helper": self.access}
        return in_thread(coordinator.serve, self.spec, folder, listen, **options)

    def join(self, name, data=None, **options):
        options = {"accept_rehearsal": self.rehearsal, "consent": lambda _: True} | options
        options = {
            "helper": self.helper and self.helper / "helper.json",
            "patience": WAIT,
        } | options
        return in_thread(
            api.join, self.invitation(name), data or self.root / f"{name}.npz", **options
        )

    def run(self, **options):
        served = self.enrol().serve()
        return self.finish(served, [self.join(name, **options) for name in self.names])

    def once(self, name, **options):
        return self.join(name, once=True, **options).result(WAIT)

    def take_turns(self, served, **options):
        """One client at a time, each for one visit, until all know that the run is over."""
        last = {}
        until(lambda: (self.home / "address").exists() or (served.done() and served.result()))
        while {last.get(name, {}).get("stopped") for name in self.names} != {"finished"}:
            last = {name: self.once(name, **options) for name in self.names}
            assert not (served.done() and served.exception()), served.result()
        served.result(WAIT)
        return list(last.values())

    def finish(self, served, joined):
        until(lambda: served.done() or any(one.done() and one.exception() for one in joined))
        if served.done():
            served.result()
        return [
            one.result(WAIT) for one in sorted(joined, key=Future.done, reverse=True)
        ], served.result(WAIT)

    def simulated(self):
        out = self.root / "simulated"
        train_in(RunFolder(out), hushfed.load_spec(self.spec, {"data.path": self.root / "all.npz"}))
        return out

    @property
    def access(self):
        return self.helper and self.helper / "coordinator.json"

    @property
    def home(self):
        return (self.federation or self.out) / "coordinator"

    @property
    def address(self):
        file = self.home / "address"
        return until(lambda: file.exists() and file.read_text().strip())

    @property
    def log(self):
        return round_log(self.out)

    @property
    def charges(self):
        """From a copy, since a running coordinator holds the ledger's lock."""
        with TemporaryDirectory() as copy:
            for file in self.out.glob("ledger.sqlite*"):
                subprocess.run(["cp", file, copy], check=True)  # Closing it here would unlock it.
            return read_chain(Path(copy, "ledger.sqlite")).all_charges

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def serve_command(self):
        (file := self.root / "spec.toml").write_text(dump_spec(self.spec))
        more = ["--helper", self.access] * bool(self.helper) + ["--rehearsal"] * self.rehearsal
        return ["serve", file, "--out", self.out, "--port", 0, *more]

    def join_command(self, name):
        accept = ["--accept-rehearsal"] * self.rehearsal
        accept += ["--helper", self.helper / "helper.json"] if self.helper else []
        return [
            "join",
            self.invitation(name),
            "--data",
            self.root / f"{name}.npz",
            "--yes",
            *accept,
        ]

    @property
    def tls(self):
        return client_context((self.home / "certificate.pem").read_text(), None)

    @property
    def token(self):
        assert self.address
        return f"Bearer {(self.home / 'operator-token').read_text()}"

    def get(self, path, authorization=""):
        port = parse_address(self.address).port
        with closing(HTTPSConnection("127.0.0.1", port, context=self.tls)) as connection:
            connection.request("GET", path, headers={"Authorization": authorization})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body, authorization):
        port = parse_address(self.address).port
        with closing(HTTPSConnection("127.0.0.1", port, context=self.tls)) as connection:
            connection.request("POST", path, body, {"Authorization": authorization})
            response = connection.getresponse()
            return response.status, response.read()

    def metric(self, name):
        lines = self.get("/metrics", self.token)[1].splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), 0)

    @contextmanager
    def puppet(self, name):
        with (
            closing(Puppet(read_invitation(self.invitation(name)))) as puppet,
            puppet.staying_alive(),
        ):
            yield puppet


class Puppet(Link):
    """A client that sends whatever a test tells it to."""

    def __init__(self, invitation):
        self.credential, self.after = os.urandom(32), wire.Turn(0, 0, 0)
        super().__init__(invitation, self.credential, WAIT, print)
        terms = self.send(wire.Join(invitation.client, invitation.secret, bytes(32)), most=1 << 20)
        self.terms = digest(terms[1])

    def check_in(self):
        """Once a round is open."""

        def word():
            found = self.send(wire.CheckIn(self.terms, {"train": 1}), most=1 << 24)[0]
            return getattr(found, "reason", None) != "busy" and found

        return until(word)

    def answer(self, number, payload, **header):
        return self.send(wire.Answer(self.terms, "train", number, **header), payload)[0].reason

    def task(self):
        while isinstance((found := self.send(wire.Poll(self.after), most=1 << 24))[0], wire.Noted):
            pass
        self.after = found[0].turn
        return found

    def until_training(self):
        self.send(wire.Accept(self.task()[0].turn))
        return self.task()

    def decline_the_rest(self):
        while not isinstance(task := self.task()[0], wire.Finished):
            self.send(wire.Decline(task.turn))
        with suppress(hushfed.RunError):
            self.send(wire.Accept(task.turn), patience=0)
