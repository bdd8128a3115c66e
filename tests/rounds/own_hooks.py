"""Hooks as a user would write them, for specs that name this file."""

import torch
from torch.nn import functional


def smoothed(output, target):
    return functional.cross_entropy(output, target, label_smoothing=0.2)


def positives(output, target):
    return (output.argmax(1) == 1).float().mean()


def rows(output, target):
    return len(target)


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=0.01, momentum=0.5)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.05, amsgrad=True)


def update(model, batches, context):
    """SGD, with a momentum that lasts from round to round."""
    for _ in range(2):
        for x, y in batches:
            model.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            for name, weight in model.named_parameters():
                context.state[name] = 0.5 * context.state.get(name, 0) + weight.grad
                weight.data -= 0.2 / context.round * context.state[name]
