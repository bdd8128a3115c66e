"""A client's data, model and epoch in ordinary torch, shared by the trainers that use it."""

from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.workloads import Workload


def build_model(workload: Workload) -> nn.Module:
    model: nn.Module = getattr(models, workload.factory)()
    return model


def load_clients(workload: Workload, data: Path) -> tuple[Tensor, Tensor]:
    x, y = workload.read_data(data)
    return torch.from_numpy(x), torch.from_numpy(y)


def batch_loss(workload: Workload, outputs: Tensor, targets: Tensor) -> Tensor:
    if workload.task == "classification":
        return nn.functional.cross_entropy(outputs, targets)
    return nn.functional.mse_loss(outputs.squeeze(1), targets)


def train_epoch(
    workload: Workload, model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor
) -> None:
    for batch in torch.randperm(len(x), device=x.device).split(workload.batch_size):
        optimizer.zero_grad()
        batch_loss(workload, model(x[batch]), y[batch]).backward()
        optimizer.step()
