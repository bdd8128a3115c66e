"""Tries a module on a few rows, before anything is charged, and learns what it needs."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from hushfed.data.clients import Array
from hushfed.data.fields import fields, row_shape
from hushfed.data.sequences import PADDING, has_positions
from hushfed.errors import ModelError, first_line
from hushfed.learning.calling import Inputs, answer, as_inputs, float_type, logits_of
from hushfed.learning.layout import Layout
from hushfed.learning.learner import Learner
from hushfed.learning.losses import SEQUENCE_LOSS, Loss
from hushfed.learning.mapping import LookUps


def inspect_model(
    module: nn.Module, loss: Loss, x: Array, y: Array, classes: int | None, seed: int
) -> Learner:
    """A learner over a copy of `module`, or the reason why it cannot be trained on such rows.

    `classes` is None in regression, and 0 for sequences whose classes the spec does not list.
    """
    _check_kind(module)
    sequences = classes is not None and has_positions(y)
    loss = SEQUENCE_LOSS if sequences and loss.by_row else loss
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            module = copy.deepcopy(module).cpu().train()
        except Exception as error:
            raise ModelError(
                f"The model cannot be copied ({first_line(error)}), and each client needs its "
                "own. Remove what copy.deepcopy cannot take."
            ) from error
        integers = x.dtype.kind in "iu" and x.dtype != np.uint8 and _takes_integers(module, x)
        if any(map(is_lazy, module.parameters())):
            # Zeros, so that no client's rows shape the first weights.
            _answer(module.eval(), np.zeros_like(x), integers)
        _check_state(module.train())
        learner = Learner(
            module=module,
            layout=Layout.of(module),
            loss=loss,
            classifies=classes is not None,
            sequences=sequences,
            integer_inputs=integers,
            smallest_batch=2 if any(isinstance(m, _BatchNorm) for m in module.modules()) else 1,
        )
        trial, generator = copy.deepcopy(module), torch.get_rng_state()
        with LookUps() as look_ups:
            output = logits_of(whole := _answer(trial, x, integers))
        if sequences:
            _check_sequence_output(output, y, classes)
        else:
            _check_output(output, learner.targets(y), classes, loss)
        if sequences and output is not whole:
            _check_shifted(x, y)
        _check_loss(loss, output, learner.targets(y))
        draws_random = not torch.equal(generator, torch.get_rng_state())
        learner = replace(learner, draws_random=draws_random, looks_up=look_ups.seen)
        # A buffer may happen to stay put on these rows, as a running mean does on zeros.
        if not integers:
            with suppress(Exception):
                answer(trial, _shifted(learner.inputs(x.copy())))
        return _with_changing_buffers(learner, trial)


def _check_kind(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("The model is TorchScript. Give the module that it was made from.")
    if lazy := [name for name, buffer in module.named_buffers() if is_lazy(buffer)]:
        raise ModelError(f"The lazy buffer {lazy[0]!r} cannot be copied. Give its layer a size.")


def _takes_integers(module: nn.Module, x: Array) -> bool:
    """Whole numbers are indices for a model that accepts them, and amounts for any other."""
    try:
        copy.deepcopy(module)(as_inputs(x.copy(), torch.float32, integers=True))
    except Exception:
        return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    return True


def _answer(module: nn.Module, x: Array, integers: bool) -> Any:
    try:
        output = answer(module, as_inputs(x.copy(), float_type(module), integers))
    except Exception as error:
        batch = f"{len(x)} rows" if x.dtype.names else f"shape {x.shape}"
        scaled = any(part.dtype == np.uint8 for part in (x, *fields(x).values()))
        raise ModelError(
            f"The model fails on a batch of {batch} ({first_line(error)}). Make it take rows of "
            f"shape {row_shape(x)}; a factory that names input_shape is given it."
            + " uint8 inputs are scaled to 0..1: store indices in a wider type."
            * scaled
        ) from error
    if not isinstance(logits_of(output), Tensor):
        raise ModelError(
            f"The model returns {type(output).__name__}. Make it return one tensor, or an object "
            "or dictionary that has it as logits."
        )
    return output


def _shifted(inputs: Inputs) -> Inputs:
    if isinstance(inputs, dict):
        return {name: _shifted(part) for name, part in inputs.items()}
    return inputs + torch.rand_like(inputs) / 2 if inputs.is_floating_point() else inputs


def _check_state(module: nn.Module) -> None:
    trainable = [p for p in module.parameters() if p.requires_grad]
    if not sum(p.numel() for p in trainable):
        raise ModelError("The model has no trainable parameters. Give it some, or unfreeze some.")
    if any(p.is_complex() or not p.isfinite().all() for p in trainable):
        raise ModelError("The model has complex or non-finite weights. Start it from real ones.")
    if odd := [name for name, t in module.state_dict().items() if not isinstance(t, Tensor)]:
        raise ModelError(f"The model's state {odd[0]!r} is not a tensor. Store it as a buffer.")


def _check_output(output: Tensor, target: Tensor, classes: int | None, loss: Loss) -> None:
    rows, *shape = target.shape
    if classes is None:
        wanted = (rows, *(shape or [1]))
        fits = output.squeeze().shape == target.squeeze().shape and len(output) == rows
    else:
        wanted = (rows, classes)
        one_logit = classes == 2 and not loss.by_row and output.shape in ((rows,), (rows, 1))
        fits = one_logit or output.shape == wanted
    if not fits:
        need = "the target needs" if classes is None else f"{classes} classes need"
        raise ModelError(
            f"The model's output for {rows} rows has shape {tuple(output.shape)}, and {need} "
            f"{wanted}. Change its last layer; a factory that names outputs is given the width."
        )


def _check_sequence_output(output: Tensor, y: Array, classes: int | None) -> None:
    least = classes or int(y.max()) + 1
    if (
        output.shape[:-1] != y.shape
        or output.shape[-1] < least
        or output.shape[-1] > (classes or math.inf)
    ):
        wanted = ", ".join(map(str, (*y.shape, classes or f"at least {least}")))
        raise ModelError(
            f"The model's output has shape {tuple(output.shape)}, and a label for each position "
            f"needs ({wanted}), with the classes last. Change its last layer; or store one-hot "
            'rows as class numbers, or set data.task = "regression" for amounts.'
        )


def _check_shifted(x: Array, y: Array) -> None:
    """Hugging Face shifts a language model's labels inside its own loss, which is not used."""
    known = y != PADDING
    for part in fields(x).values() or [x]:
        if part.shape == y.shape and len(set(y[known])) > 2 and (part[known] == y[known]).all():
            raise ModelError(
                "y repeats the inputs, so the model would only learn to copy them. y is the "
                "target at each position: for the next token, give tokens[:, :-1] as the input "
                "and tokens[:, 1:] as y."
            )


def _check_loss(loss: Loss, output: Tensor, target: Tensor) -> None:
    try:
        value = loss.mean(output, target)
        if value.requires_grad:
            value.backward()
    except Exception as error:
        raise ModelError(
            f"The loss {loss.name} or its gradient fails ({first_line(error)}). "
            "It must take (output, target) and return a tensor."
        ) from error
    if output.requires_grad and not value.requires_grad:
        raise ModelError(f"The loss {loss.name} has no gradient. Compute it from the output.")


def _with_changing_buffers(learner: Learner, trial: nn.Module) -> Learner:
    module = learner.module
    for name, weight in module.named_parameters():
        if not weight.requires_grad and _differs(weight, trial.get_parameter(name)):
            raise ModelError(
                f"A forward pass changes the frozen parameter {name!r}, which would carry one "
                "client's data to the next. Leave it unchanged, or make it trainable."
            )
    before = dict(module.named_buffers())
    if gone := [name for name in before if trial.get_buffer(name) is None]:
        raise ModelError(f"A forward pass sets the buffer {gone[0]!r} to None. Keep it a tensor.")
    changing = [n for n, buffer in before.items() if _differs(buffer, trial.get_buffer(n))]
    saved = module.state_dict()
    statistics = [n for n in changing if before[n].is_floating_point() and n in saved]
    if reshaped := [n for n in statistics if before[n].shape != trial.get_buffer(n).shape]:
        raise ModelError(f"A forward pass reshapes the buffer {reshaped[0]!r}. Keep its shape.")
    layout = Layout.of(module, statistics)
    return replace(learner, layout=layout, changing_buffers=tuple(changing))


def _differs(before: Tensor, after: Tensor) -> bool:
    return before.shape != after.shape or not torch.equal(before.nan_to_num(), after.nan_to_num())
