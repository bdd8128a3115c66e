"""Picks the fastest engine that gives the loop's result, from the model and the clients' sizes."""

from dataclasses import dataclass, replace

import numpy as np

from hushfed.data.clients import Array, Clients
from hushfed.learning.batches import batch_width
from hushfed.learning.engine import Engine
from hushfed.learning.frozen import FrozenPrefix, split_frozen
from hushfed.learning.learner import Learner
from hushfed.learning.loop import LoopEngine
from hushfed.learning.side_effects import has_forward_hooks
from hushfed.learning.stack.chain import read_chain
from hushfed.learning.stack.compiled import compiled, summed_block_size
from hushfed.learning.stack.engine import StackEngine
from hushfed.learning.stack.stage import Factoring
from hushfed.learning.stack.tracing import NotAChainError
from hushfed.learning.traced.engine import MOST_TRACES, BatchedEngine
from hushfed.learning.traced.step import may_pad
from hushfed.learning.trial import BATCH, Trial, keeps_rows_apart, what_it_draws
from hushfed.spec.schema import Training

FACTORING: dict[str, Factoring] = {"auto": "where cheaper", "fused": "never", "factored": "always"}


@dataclass(frozen=True)
class Choice:
    engine: Engine
    reason: str
    fell_back: bool = False  # To the loop, or from the engine that was asked for.
    prefix: FrozenPrefix | None = None

    def feeding(self, clients: Clients) -> Clients:
        """The clients as the engine takes them."""
        return self.prefix.over(clients) if self.prefix else clients


def choose_engine(
    learner: Learner,
    training: Training,
    asked: str,
    x: Array,
    y: Array,
    sizes: Array,
    *,
    own_starts: bool = False,
) -> Choice:
    """`x` and `y` are sample rows; `sizes` has each eligible client's count of rows.

    With `own_starts`, the engine and its blocks suit clients that each start from other weights.
    """
    if asked == "loop":
        Trial(learner, training, x, y)
        return Choice(_loop(learner, training, x, y), "run.engine asks for it")
    prefix = None
    if split := split_frozen(learner, x):
        prefix, learner = split
        x = prefix.features(x)
    typical = int(np.median(sizes))
    unshared = own_starts and asked in ("auto", "factored")
    choice = _fastest(learner, training, "fused" if unshared else asked, x, y, sizes)
    reason = choice.reason
    if unshared and choice.engine.name == "fused":
        reason = "the model is a chain of known layers, and clients start from their own weights"
    if choice.engine.name != "loop":
        block = summed_block_size(choice.engine, typical)
        rows = "1 row" if typical == 1 else f"{typical:,} rows"
        reason += f"; a block holds up to {block:,} clients of {rows}"
    if prefix:
        reason += "; the frozen first layers run once for each example"
    fell_back = choice.engine.name == "loop" or asked not in ("auto", choice.engine.name)
    return replace(choice, reason=reason, fell_back=fell_back, prefix=prefix)


def _fastest(
    learner: Learner, training: Training, asked: str, x: Array, y: Array, sizes: Array
) -> Choice:
    trial, loop = Trial(learner, training, x, y), _loop(learner, training, x, y)
    trainable = (p for p in learner.module.parameters() if p.requires_grad)
    if any(p.dtype != learner.layout.dtype for p in trainable):
        return Choice(loop, "the model has weights in half or mixed precision")
    if learner.needs_loop or learner.gradient_hooks:
        cause = learner.needs_loop or f"{next(iter(learner.gradient_hooks))!r} has a gradient hook"
        return Choice(loop, f"only the loop can take the model, as {cause}")
    passed_over = ""
    if asked in FACTORING:
        try:
            return _stacked(learner, training, FACTORING[asked], x, trial, int(np.median(sizes)))
        except NotAChainError as error:
            passed_over = f"the model is no plain chain of layers, as {error}; "
    traced = _traced(learner, training, x, y, trial, sizes)
    if isinstance(traced, str):
        return Choice(loop, f"its training step cannot be traced: {traced}")
    unpadded = "" if traced.pad else ", with batches left unpadded"
    return Choice(traced, f"{passed_over}its training step is traced{unpadded}")


def _loop(learner: Learner, training: Training, x: Array, y: Array) -> LoopEngine:
    return LoopEngine(learner, training, what_it_draws(learner, x, y))


def _traced(
    learner: Learner, training: Training, x: Array, y: Array, trial: Trial, sizes: Array
) -> BatchedEngine | str:
    """The batched engine, or what stands in its way."""
    width = batch_width(training, int(sizes.max()))
    if may_pad(learner):
        engine = BatchedEngine(learner, training, pad=True)
        if not trial.obstacle(engine) and keeps_rows_apart(learner, x, width):
            return engine.measured(x[:BATCH], y[:BATCH])
    if len(np.unique(sizes % width)) > MOST_TRACES:
        return "its batches cannot be padded, and come in too many sizes"
    engine = BatchedEngine(learner, training, pad=False)
    return trial.obstacle(engine) or engine.measured(x[:BATCH], y[:BATCH])


def _stacked(
    learner: Learner, training: Training, factoring: Factoring, x: Array, trial: Trial, typical: int
) -> Choice:
    if x.dtype.names:
        raise NotAChainError("its inputs have names")
    if learner.changing_buffers:
        raise NotAChainError(f"it changes the buffer {learner.changing_buffers[0]!r}")
    if has_forward_hooks(learner.module):
        raise NotAChainError("it has a forward hook")
    chain = read_chain(learner.fresh_module(), learner.layout, learner.inputs(x))
    engine = StackEngine("fused", learner, training, chain, factoring)
    if (whole := compiled(engine, typical)) and not trial.obstacle(whole):
        shared = " on weights that clients share" if whole.name == "factored" else ""
        reason = f"the model is a chain of plain layers, which a compiled kernel trains{shared}"
        return Choice(whole, reason)
    if obstacle := trial.obstacle(engine):
        raise NotAChainError(obstacle)
    if factored := engine.factored_layers(typical):
        layers = f"{factored} of {len(chain.dense)} dense layers"
        cause = "run.engine asks for it" if factoring == "always" else "clients take few steps"
        reason = f"{cause}, so they share one product in {layers}"
        return Choice(replace(engine, name="factored"), reason)
    reasons = {
        "never": "run.engine asks for it",
        "always": "factors need a dense layer, plain SGD and a built-in loss with one target a row",
        "where cheaper": "the model is a chain of known layers, and factors would not pay",
    }
    return Choice(engine, reasons[factoring])
