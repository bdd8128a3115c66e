"""The model and its loss."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import (
    Count,
    File,
    Function,
    Hook,
    Positive,
    Section,
    Task,
    name_or_hook,
)

LOSS_TASKS: dict[str | None, Task] = {
    "cross_entropy": "classification",
    "mse": "regression",
    "mae": "regression",
    "huber": "regression",
    "pinball": "regression",
    "poisson": "regression",
    "multi_label": "regression",  # Each label is an amount from 0 to 1.
}
Level = Annotated[float, Meta(gt=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=1e12)]


class Model(Section, frozen=True, kw_only=True):
    """A spec with a factory or its own loss runs that code, in `plan` too. Run only specs that you
    trust.
    """

    kind: Literal["auto", "trees", "linear", "mlp", "cnn", "seq2point", "forecast"] | None = None
    """The built-in model. `"auto"` and `"trees"` are [boosted models for
    tables](guides/tables.md#the-model), `"forecast"` is for [forecasts](guides/forecasts.md), and
    the others are [networks](models.md#built-in).

    Default: `"linear"`; `"mlp"` with `hidden`; `"forecast"` with `data.window.horizon`
    """
    hidden: Annotated[tuple[Count, ...], Meta(description="a list of layer widths")] | None = None
    """The widths of the dense layers of `"mlp"`, `"cnn"` and `"seq2point"`.

    Default: 64, one layer
    """
    depth: Annotated[int, Meta(ge=1, le=8, description="a whole number from 1 to 8")] | None = None
    """The depth of each tree, for `"trees"`.

    Default: 4; 2 where the noise is large
    """
    additive_share: (
        Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] | None
    ) = None
    """The share of the boosting rounds that fit a curve for each column, before any tree.

    Default: 0 for `"trees"`; 0.6 to 1 for `"auto"`
    """
    factory: Function | None = None
    """A function that returns any `nn.Module`, in place of `kind`. It is given `input_shape` and
    `outputs` if it has parameters of those names.
    """
    init: File | None = None
    """The folder of an earlier run, whose model this one starts from. That run's ε is [carried
    over](guides/budget.md).
    """
    loss: Annotated[str, name_or_hook(*map(str, LOSS_TASKS))] | None = None
    """A [built-in loss](models.md#losses), or a [loss of your own](guides/extending.md#a-loss).

    Default: `"cross_entropy"` or `"mse"`, by task
    """
    class_weights: (
        Annotated[tuple[Weight, ...], Meta(min_length=2, description="a list of weights from 0 up")]
        | None
    ) = None
    """For `"cross_entropy"`: a factor on each row's loss, for each class in the order of
    `data.encoding.classes`.
    """
    huber_delta: Positive | None = None
    """For `"huber"`: the error at which the loss turns linear, on the scale of the model's targets.

    Default: 1
    """
    quantiles: (
        Annotated[
            tuple[Level, ...],
            Meta(min_length=1, max_length=99, description="a list of numbers between 0 and 1"),
        ]
        | None
    ) = None
    """For `"pinball"`: the quantiles to predict, with one output for each.

    Default: 0.1, 0.5 and 0.9
    """
    metrics: (
        Annotated[
            tuple[Hook, ...], Meta(max_length=32, description='a list of up to 32 "file.py:name"')
        ]
        | None
    ) = None
    """[Metrics of your own](guides/extending.md#metrics), each a function of `(output, target)`."""

    @property
    def has_own_loss(self) -> bool:
        return ":" in (self.loss or "")

    @property
    def scales_target(self) -> bool:
        """If not, the loss gets a regression target in its own units."""
        return not (self.has_own_loss or self.loss in ("poisson", "multi_label"))

    @property
    def levels(self) -> tuple[float, ...]:
        """The quantiles that the model predicts, if it does."""
        return (self.quantiles or (0.1, 0.5, 0.9)) if self.loss == "pinball" else ()
