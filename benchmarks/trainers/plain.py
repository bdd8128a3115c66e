"""The baseline: what a careful engineer writes by hand, with one module and one optimiser.

It samples a Poisson cohort, shuffles, clips and adds noise. It has no accountant, ledger or
checkpoint, and its randomness is torch's, which is not cryptographic.
"""

import sys
from pathlib import Path

import torch

from benchmarks.trainers.job import Job
from benchmarks.trainers.local_sgd import build_model, load_clients, train_epoch
from benchmarks.workloads import CLIP, NOISE_MULTIPLIER, Workload


class PlainLoop:
    def __init__(self, workload: Workload, data: Path, device: str = "cpu") -> None:
        self.workload = workload
        self.x, self.y = (rows.to(device) for rows in load_clients(workload, data))
        self.model = build_model(workload).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=workload.lr)
        self.local = [parameter.detach() for parameter in self.model.parameters()]
        self.central = [tensor.clone() for tensor in self.local]

    def clipped_sum(self, clients: list[int]) -> list[torch.Tensor]:
        totals = [torch.zeros_like(tensor) for tensor in self.central]
        for client in clients:
            for local, central in zip(self.local, self.central, strict=True):
                local.copy_(central)
            train_epoch(self.workload, self.model, self.optimizer, self.x[client], self.y[client])
            # In place: the next client overwrites these weights anyway.
            for local, central in zip(self.local, self.central, strict=True):
                local.sub_(central)
            norm = torch.stack([difference.norm() for difference in self.local]).norm().item()
            for total, difference in zip(totals, self.local, strict=True):
                total.add_(difference, alpha=CLIP / max(norm, CLIP))
        return totals

    def train_round(self, cohort: int) -> int:
        population = self.workload.population
        clients = (torch.rand(population) < cohort / population).nonzero().flatten().tolist()
        for central, total in zip(self.central, self.clipped_sum(clients), strict=True):
            total.add_(torch.randn_like(total), alpha=NOISE_MULTIPLIER * CLIP)
            central.add_(total, alpha=1 / self.workload.cohort)
        return len(clients)


if __name__ == "__main__":
    job = Job.from_arguments(sys.argv[1:])
    loop = PlainLoop(job.workload, job.data)
    job.announce_first_round()
    job.time_rounds(loop.train_round)
