"""Real runs with a spy on each release, so that a test sees what an observer would."""

import json
import math
import re
from dataclasses import dataclass, field, replace

import numpy as np
import safetensors.numpy
import torch
from privacy.specs import private_spec
from scipy.optimize import brentq
from scipy.stats import norm
from torch import nn
from toys import round_log, senders

from hushfed.privacy.events import Receipt
from hushfed.privacy.mechanism import Mechanism
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import read_chain
from hushfed.simulation.api import train_in
from hushfed.simulation.fleet import SimulatedFleet

# The deviation of so many draws has a relative error of 0.0032.
PADDING = 50_000
HUGE, OVERFLOWING = 1e9, 3e38

CONTROLLED = {"controller.max_cohort": 9, "privacy.epsilon": 30.0}
BLT = {"privacy.noise": "blt", "privacy.min_separation": 2, "training.max_participations": 2}
SECURE = {"training.sampling": "all", "secure_aggregation.max_dropout": 0.5}
HELPER = {
    "training.sampling": "check-in",
    "secure_aggregation.protocol": "helper",
    "privacy.trust": "distributed",
}
# For ten clients and a cohort of four.
MECHANISMS = {
    "poisson": {},
    "fixed": {"training.sampling": "fixed"},
    "all": {"training.sampling": "all"},
    "capped": {"aggregation.weighting": "capped", "aggregation.cap": 2.0},
    "adaptive": {"aggregation.clip": "adaptive"},
    "schedule": {"schedule": {"from_round": [3, 5], "cohort": [7, 10], "noise": [1.5, 3.0]}},
    "controller": CONTROLLED,
    "local": {"privacy.trust": "local"},
    "dp-sgd": {"privacy.unit": "example", "training.min_examples": 2},
    "blt": BLT,
    "secure": SECURE,
    "distributed": SECURE | {"privacy.trust": "distributed", "secure_aggregation.max_corrupt": 0.1},
}


class Sender(nn.Module):
    """A client's update is its target and then zeros, whatever the weights are."""

    def __init__(self, width=1, padding=PADDING):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(width))
        self.padding = nn.Parameter(torch.zeros(padding))

    def forward(self, x):
        return (self.value - self.value.detach() + 0 * self.padding.sum()).expand(len(x), -1)


class Crash(Exception):
    pass


@dataclass
class Seen:
    mechanism: object
    partial_sum: object
    receipt: object
    release: object


@dataclass
class Spy:
    """Holds the rounds of every run since it was made, lost ones too."""

    rounds: list = field(default_factory=list)
    cohorts: list = field(default_factory=list)
    crashes_at: tuple = ()  # Just after so many releases.
    summary: object = None

    @property
    def updates(self):
        return np.array([seen.release.mean.double().numpy() for seen in self.rounds])

    def attach(self, patch):
        def watching(mechanism, summed, receipt, release=Mechanism.release):
            released, following = release(mechanism, summed, receipt)
            self.rounds.append(Seen(mechanism, summed, receipt, released))
            if len(self.rounds) in self.crashes_at:
                raise Crash
            return released, following

        def collecting(fleet, request, invited, collect=SimulatedFleet.call):
            call = collect(fleet, request, invited)
            self.cohorts.append(call.invited.tolist())
            return call

        patch.setattr(Mechanism, "release", watching)
        patch.setattr(SimulatedFleet, "call", collecting)

    def run(self, monkeypatch, out, settings, updates, data=None, padding=PADDING):
        """Resumes the run in `out`, if there is one."""
        width = np.size(updates[0])
        spec = private_spec({"run": {"engine": "loop", "threads": 1}} | settings, width)
        with monkeypatch.context() as patch:
            self.attach(patch)
            model, data = Sender(width, padding), data or senders(updates, 2)
            self.summary = train_in(RunFolder(out), spec, model, data, resume=True)[1]
        return self


def releases(mechanism, summed, count):
    """Of one sum, in so many rounds that differ only in their noise."""
    rounds = (replace(mechanism, round=number) for number in range(count))
    return [each.release(summed, Receipt(each.event))[0] for each in rounds]


def gaussian_mu(epsilon, delta=1e-5):
    """The shift, in deviations, of the one Gaussian release that has this ε."""

    def excess(mu):
        low, high = norm.cdf(-mu / 2 - epsilon / mu), norm.cdf(mu / 2 - epsilon / mu)
        return high - math.exp(epsilon) * low - delta

    return brentq(excess, 1e-3, 100)


def largest_stored(folder):
    """Beside the simulated fleet's own exact figures, which no real coordinator has."""
    summary = json.loads((folder / "summary.json").read_text()) | {"population": None}
    text = json.dumps(summary) + repr(round_log(folder))
    text += repr(read_chain(folder / "ledger.sqlite").entries)
    numbers = list(map(float, re.findall(r"(?<![\w.])\d+\.?\d*(?:e[+-]?\d+)?\b", text)))
    for file in folder.glob("*.safetensors"):
        arrays = safetensors.numpy.load_file(file)
        if "mechanism/controller" in arrays:  # Its last is a ratio of noised values, of any size.
            arrays["mechanism/controller"] = arrays["mechanism/controller"][:-1]
        numbers += [abs(a).max() for name, a in arrays.items() if not name.startswith("fleet/")]
    return np.max(numbers)
