"""Tries a module on a few rows, before anything is charged, and learns what it needs."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hushfed.data.clients import Array
from hushfed.data.fields import fields, row_shape
from hushfed.data.sequences import PADDING, has_positions
from hushfed.errors import ModelError, first_line
from hushfed.learning.inputs import (
    Inputs,
    answer,
    as_inputs,
    float_type,
    forward_all,
    logits_of,
    named_logits,
    tensors_in,
)
from hushfed.learning.layout import Layout
from hushfed.learning.learner import Learner, Predicts
from hushfed.learning.losses import SEQUENCE_LOSSES, Loss
from hushfed.learning.mapping import LookUps
from hushfed.learning.module_state import (
    changes,
    detached_copy,
    differs,
    gradient_hooks,
    holdings,
    mixes_rows,
    start_training,
)
from hushfed.learning.outputs import PROBE_ROWS, has_classes_first, output_kind
from hushfed.learning.side_effects import Watcher, has_backward_hooks


def inspect_model(
    given: nn.Module,
    loss: Loss,
    x: Array,
    y: Array,
    classes: int | None,
    seed: int,
    *,
    format_1: bool = False,
) -> Learner:
    """A learner over a copy of the module, or the reason why it cannot be trained on such rows.

    `classes` is None in regression, and 0 for sequences whose classes the spec does not list.
    A run that began in `format_1` has every layer in training mode, and its classes last.
    """
    _check_kind(given)
    if not format_1:
        _check_masks(x)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        learner = _first_learner(given, loss, x, y, classes, format_1)
        integers, trial = learner.integer_inputs, learner.fresh_module()
        generator = torch.get_rng_state()
        with LookUps() as look_ups:
            whole = _answer(trial, x, integers)
        if learner.sequences:
            learner = _with_class_axis(learner, x, y, format_1)
        misfit = _misfit(learner, whole, y, classes)
        if misfit and loss.by_row:
            raise ModelError(misfit)
        if learner.sequences and not misfit and logits_of(whole) is not whole:
            _check_shifted(x, y)
        learner = replace(learner, loss=_fitted(learner.loss, whole, learner.targets(y), misfit))
        learner = _with_meaning(learner, whole, y, fits=not misfit)
        draws_random = not torch.equal(generator, torch.get_rng_state())
        learner = replace(learner, draws_random=draws_random, looks_up=look_ups.seen)
        # A buffer may happen to stay put on these rows, as a running mean does on zeros.
        if not integers:
            with suppress(Exception):
                answer(trial, _shifted(learner.inputs(x.copy())))
        learner = _with_side_effects(learner, given, x, y)
        learner = _with_local_state(_with_changing_buffers(learner, trial), trial, x)
        if learner.headline == "accuracy" and not (learner.sequences or loss.by_row):
            learner = replace(learner, output_kind=output_kind(learner.fresh_module, x, integers))
        return learner


def _first_learner(
    given: nn.Module, loss: Loss, x: Array, y: Array, classes: int | None, format_1: bool
) -> Learner:
    try:
        module = detached_copy(given).cpu()
    except Exception as error:
        raise ModelError(
            f"The model cannot be copied ({first_line(error)}), and each client needs its "
            "own. Remove what copy.deepcopy cannot take."
        ) from error
    start_training(module.train() if format_1 else module)
    integers = x.dtype.kind in "iu" and x.dtype != np.uint8 and _takes_integers(module, x)
    if any(map(is_lazy, module.parameters())):
        modes = [layer.training for layer in module.modules()]
        # Zeros, so that no client's rows shape the first weights.
        _answer(module.eval(), np.zeros_like(x), integers)
        for layer, training in zip(module.modules(), modes, strict=True):
            layer.training = training
    _check_state(module)
    _check_tables(module)
    return Learner(
        module=module,
        layout=Layout.of(module),
        loss=loss,
        classifies=classes is not None,
        sequences=classes is not None and has_positions(y),
        integer_inputs=integers,
        gradient_hooks=gradient_hooks(given),
        smallest_batch=2 if mixes_rows(module) else 1,
    )


def _with_class_axis(learner: Learner, x: Array, y: Array, format_1: bool) -> Learner:
    fresh, integers = learner.fresh_module, learner.integer_inputs
    first = not format_1 and has_classes_first(fresh, x, integers, y.shape[1:])
    if learner.loss.by_row and not learner.loss.is_plain:
        raise ModelError(
            "model.class_weights is for one label a row. For a label at each position, remove it "
            "and give a loss of your own."
        )
    loss = SEQUENCE_LOSSES[first] if learner.loss.by_row else learner.loss
    return replace(learner, classes_first=first, loss=loss)


def _check_kind(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("The model is TorchScript. Give the module that it was made from.")
    if lazy := [name for name, buffer in module.named_buffers() if is_lazy(buffer)]:
        raise ModelError(f"The lazy buffer {lazy[0]!r} cannot be copied. Give its layer a size.")


def _check_masks(x: Array) -> None:
    for name, part in fields(x).items():
        if part.dtype == np.uint8 and part.max(initial=0) == 1:
            raise ModelError(
                f"The input {name!r} has only 0 and 1, and as uint8 it would be taken for pixels "
                "and divided by 255. Store it as bool, int64 or float32."
            )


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
    if named_logits(output) is None and not tensors_in(output):
        raise ModelError(_without_logits(output))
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


def _check_tables(module: nn.Module) -> None:
    """Only a rare row may show it, so it is better told now than in the middle of the run."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            table = layer.weight
            if not table.requires_grad and table.norm(layer.norm_type, 1).max() > layer.max_norm:
                raise ModelError(
                    f"max_norm rescales each row of the frozen parameter '{name}.weight' that is "
                    "looked up, which would show who holds it. Remove max_norm, and give the "
                    f"layer table.renorm({layer.norm_type:g}, 0, {layer.max_norm:g})."
                )


def _without_logits(output: Any) -> str:
    return (
        f"The model returns {type(output).__name__}. Make it return one tensor, or an object or "
        "dictionary that has it as logits. A loss of your own may take other tensors too."
    )


def _misfit(learner: Learner, whole: Any, y: Array, classes: int | None) -> str | None:
    """Why the output cannot be read as the target's classes or amounts, if so."""
    if (output := named_logits(whole)) is None:
        return _without_logits(whole)
    if learner.sequences:
        return _sequence_misfit(output, y, classes, learner.classes_first)
    return _row_misfit(output, learner.targets(y), classes, learner.loss)


def _row_misfit(output: Tensor, target: Tensor, classes: int | None, loss: Loss) -> str | None:
    rows, *shape = target.shape
    if len(loss.quantiles) > 1:
        wanted: tuple[int, ...] = (rows, math.prod(shape) * len(loss.quantiles))
        fits = output.shape in (wanted, (*target.shape, len(loss.quantiles)))
    elif classes is None:
        wanted = (rows, *(shape or [1]))
        fits = output.squeeze().shape == target.squeeze().shape and len(output) == rows
    else:
        wanted = (rows, classes)
        one_logit = classes == 2 and not loss.by_row and output.shape in ((rows,), (rows, 1))
        fits = one_logit or output.shape == wanted
    if fits:
        return None
    need = "the target needs" if classes is None else f"{classes} classes need"
    too_many = classes is not None and output.ndim == 2 and 1 < output.shape[1] < classes
    return (
        f"The model's output for {rows} rows has shape {tuple(output.shape)}, and {need} "
        f"{wanted}. Change its last layer; a factory that names outputs is given the width."
        + " Whole-number labels count from 0: if yours do not, list them in data.encoding.classes."
        * too_many
    )


def _sequence_misfit(output: Tensor, y: Array, classes: int | None, first: bool) -> str | None:
    least = classes or int(y.max()) + 1
    shape = (output.movedim(1, -1) if first else output).shape
    if shape[:-1] == y.shape and least <= shape[-1] <= (classes or math.inf):
        return None
    wanted = ", ".join(map(str, (*y.shape, classes or f"at least {least}")))
    return (
        f"The model's output has shape {tuple(output.shape)}, and a label for each position "
        f"needs ({wanted}), with the classes last. Change its last layer; or store one-hot "
        'rows as class numbers, set model.loss = "multi_label" for several labels a row, or set '
        'data.task = "regression" for amounts.'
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


def _fitted(loss: Loss, whole: Any, target: Tensor, misfit: str | None) -> Loss:
    """A user's loss decides what fits. It gets the first form of the output that it can take."""
    logits, errors = named_logits(whole), []
    forms = [] if logits is None else [loss, replace(loss, squeezes=False)]
    if whole is not logits and not loss.by_row and loss not in SEQUENCE_LOSSES:
        forms.insert(0, replace(loss, takes_whole=True))
    for form in forms:
        try:
            value = form.mean(whole if form.takes_whole else logits, target)
            if value.requires_grad:
                value.backward(retain_graph=True)
        except Exception as error:
            errors.append(error)
            continue
        if logits_of(whole).requires_grad and not value.requires_grad:
            raise ModelError(f"The loss {loss.name} has no gradient. Compute it from the output.")
        return form
    raise ModelError(
        f"The loss {loss.name} or its gradient fails ({first_line(errors[0])}). "
        "It must take (output, target) and return a tensor." + f" {misfit}" * bool(misfit)
    ) from errors[0]


def _with_meaning(learner: Learner, whole: Any, y: Array, fits: bool) -> Learner:
    """What the outputs predict decides what is measured. Only shapes and the loss tell it."""
    loss = learner.loss
    predicts: Predicts = "target"
    if loss.by_row and loss.name == "multi_label":
        predicts = "labels"
    elif loss.quantiles:
        predicts = "target" if 0.5 in loss.quantiles else "other"
    elif not fits or not (loss.by_row or learner.classifies or _aims_at_target(loss, whole, y)):
        predicts = "other"
    if predicts == "other" and learner.sequences:
        learner = replace(learner, sequences=False, classes_first=False)
    needs_loop = "its loss takes a tuple or a dictionary"
    return replace(learner, predicts=predicts, needs_loop=needs_loop if loss.takes_whole else None)


def _aims_at_target(loss: Loss, whole: Any, y: Array) -> bool:
    """Whether the loss is least where the output is the target, and not its logit or logarithm.

    The targets are made up, so that every client and the coordinator find the same.
    """
    logits = logits_of(whole)
    target = torch.linspace(0.2, 0.8, y.size, dtype=logits.dtype).view(y.shape)
    values = []
    with torch.no_grad(), suppress(Exception):
        for shift in (0, -0.05, 0.05):
            logits.data = (target + shift).view(logits.shape)
            values.append(float(loss.mean(whole if loss.takes_whole else logits, target)))
    return len(values) == 3 and values[0] < min(values[1:])


def _with_side_effects(learner: Learner, given: nn.Module, x: Array, y: Array) -> Learner:
    watcher, module = Watcher(), learner.fresh_module()
    weights = {name: module.get_parameter(name) for name in learner.layout.parameters}
    generator, hooked = torch.get_rng_state(), has_backward_hooks(module)
    with watcher.watching():
        output = learner.forward(module, x.copy())
        first = logits_of(output).clone()
        loss = learner.loss.mean(
            output if learner.loss.takes_whole else first.clone(), learner.targets(y)
        )
        # A hook may read a mask that the module holds, which no rows can reach from there.
        _check_borrowed([*given.named_parameters(), *given.named_buffers()], watcher)
        if loss.requires_grad and (hooked or watcher.effects):
            loss.backward()
        for name, hooks in learner.gradient_hooks.items():
            hooks.applied(weights[name], torch.zeros_like(weights[name]))
    _check_borrowed([(n, p) for n, p in given.named_parameters() if p.requires_grad], watcher)
    effects = watcher.effects + ["it has a backward hook"] * hooked
    draws = learner.draws_random or not generator.equal(torch.get_rng_state())
    if not effects and not _repeats(learner, x, generator, first):
        effects.append("two passes over the same rows differ")
    in_python = bool(effects or learner.generators_of(module))
    return replace(
        learner,
        needs_loop=next(iter(effects), learner.needs_loop),
        draws_random=draws or in_python,
        draws_in_python=in_python,
    )


def _check_borrowed(tensors: list[tuple[str, Any]], watcher: Watcher) -> None:
    if name := next((name for name, tensor in tensors if id(tensor) in watcher.tensors), None):
        raise ModelError(
            f"A copy of the model still uses the original's {name!r}, through a lambda, a hook or "
            "a global, so clients would share it. Reach it through self, in a method."
        )


def _repeats(learner: Learner, x: Array, generator: Tensor, output: Tensor) -> bool:
    """Whether the same rows, and the same state of torch's generator, give that output again."""
    torch.set_rng_state(generator)
    again = logits_of(learner.forward(learner.fresh_module(), x.copy()))
    return torch.allclose(output, again, 1e-4, equal_nan=True)


def _with_local_state(learner: Learner, trial: nn.Module, x: Array) -> Learner:
    """What every pass sets, such as a cache, stays in one client's copy, and is never saved."""
    module = learner.module
    # With other weights, since weight_norm and pruning set an attribute that follows them.
    tested = learner.fresh_module(learner.layout.read(module) + 0.01)
    with suppress(Exception):
        forward_all(tested, x[:PROBE_ROWS], learner.integer_inputs)
    changing = {id(module.get_buffer(name)) for name in learner.changing_buffers}
    known = {held.name for held in holdings(module) if id(held.value) in changing}
    found = (*changes(module, trial), *changes(module, tested))
    others = [h for h in found if h.name not in known and h.keys[-1] != "training"]
    saved = module.state_dict()
    if fixed := next((held for held in others if held.name in saved), None):
        raise ModelError(fixed.complaint)
    cause = f"a forward pass sets the {others[0].title}" if others else None
    return replace(
        learner,
        local_state=frozenset(known | {held.name for held in others}),
        needs_loop=learner.needs_loop or cause,
    )


def _follows_weights(trial: nn.Module, buffer: str) -> bool:
    owner = trial.get_submodule(buffer.rpartition(".")[0])
    return type(owner).__name__ == "_SpectralNorm" and owner.training


def _with_changing_buffers(learner: Learner, trial: nn.Module) -> Learner:
    module = learner.module
    before = dict(module.named_buffers())
    if gone := [name for name in before if trial.get_buffer(name) is None]:
        raise ModelError(f"A forward pass sets the buffer {gone[0]!r} to None. Keep it a tensor.")
    # Spectral norm's vectors may have converged for the first weights, and still follow later ones.
    changing = [
        name
        for name, buffer in before.items()
        if differs(buffer, trial.get_buffer(name)) or _follows_weights(trial, name)
    ]
    saved = module.state_dict()
    statistics = [n for n in changing if before[n].is_floating_point() and n in saved]
    if reshaped := [n for n in statistics if before[n].shape != trial.get_buffer(n).shape]:
        raise ModelError(f"A forward pass reshapes the buffer {reshaped[0]!r}. Keep its shape.")
    layout = Layout.of(module, statistics)
    return replace(learner, layout=layout, changing_buffers=tuple(changing))
