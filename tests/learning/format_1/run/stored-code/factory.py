import torch
from torch import nn


def build(input_shape):
    """Its BatchNorm is frozen in evaluation mode, which format 1 did not respect."""
    frozen = nn.BatchNorm1d(input_shape[0]).requires_grad_(False).eval()
    return nn.Sequential(frozen, nn.Linear(input_shape[0], 1))


def huber(output, target):
    return torch.nn.functional.smooth_l1_loss(output, target)
