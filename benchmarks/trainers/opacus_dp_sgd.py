"""Opacus: DP-SGD in each client, inside a hand-written loop of FedAvg.

Its batches are Poisson samples, taken from tensors without a `DataLoader`. It has no accountant,
ledger or checkpoint, and its randomness is not cryptographic. Run without a mode, it prints the
fastest of those that take the model.
"""

import json
import math
import sys
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.trainers.job import Job
from benchmarks.trainers.local_sgd import build_model, load_clients
from benchmarks.workloads import CLIP, NOISE_MULTIPLIER, Workload

MODES = ("hooks", "functorch", "ew", "ghost")
TRIAL_STEPS = 6


class Simulation:
    def __init__(self, workload: Workload, data: Path, mode: str) -> None:
        self.workload = workload
        self.x, self.y = load_clients(workload, data)
        model = ModuleValidator.fix(build_model(workload))
        self.loss = nn.CrossEntropyLoss() if workload.task == "classification" else nn.MSELoss()
        self.model, self.optimizer, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=workload.lr),
            criterion=self.loss,
            data_loader=DataLoader(TensorDataset(self.x[0], self.y[0]), workload.batch_size),
            noise_multiplier=NOISE_MULTIPLIER,
            max_grad_norm=CLIP,
            grad_sample_mode=mode,
        )
        if mode == "ghost":
            self.loss = rest[0]
        self.optimizer.attach_step_hook(lambda _: None)  # in place of the accountant
        self.local = [parameter.detach() for parameter in self.model.parameters()]
        self.central = [tensor.clone() for tensor in self.local]

    def step(self, client: int) -> None:
        workload = self.workload
        batch = torch.rand(workload.examples) < workload.batch_size / workload.examples
        self.optimizer.zero_grad()
        self.loss(self.model(self.x[client][batch]), self.y[client][batch]).backward()
        self.optimizer.step()

    def train_round(self, cohort: int) -> int:
        workload, totals = self.workload, [torch.zeros_like(tensor) for tensor in self.central]
        for client in range(workload.population):
            for local, central in zip(self.local, self.central, strict=True):
                local.copy_(central)
            for _ in range(math.ceil(workload.examples / workload.batch_size)):
                self.step(client)
            for total, local in zip(totals, self.local, strict=True):
                total.add_(local)
        self.central = [total.div_(workload.population) for total in totals]
        return workload.population


def fastest_mode(job: Job) -> str:
    seconds = {}
    for mode in MODES:
        with suppress(Exception):  # not every mode takes every model
            step, timings = partial(Simulation(job.workload, job.data, mode).step, 0), []
            for _ in range(TRIAL_STEPS):
                started = time.process_time()
                step()
                timings.append(time.process_time() - started)
            seconds[mode] = min(timings)
    return min(seconds, key=seconds.__getitem__)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job, modes = Job.from_arguments(sys.argv[1:5]), sys.argv[5:]
    if modes:
        simulation = Simulation(job.workload, job.data, *modes)
        job.announce_first_round()
        job.time_rounds(simulation.train_round)
    else:
        print(json.dumps({"mode": fastest_mode(job)}))
