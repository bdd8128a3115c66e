"""The guess to beat: one number, whatever the meter says."""

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.zeros(1))

    def forward(self, windows: Tensor) -> Tensor:
        return self.value.expand(len(windows), 1)
