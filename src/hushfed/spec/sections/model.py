"""The model and its loss."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import (
    Count,
    File,
    Function,
    Section,
)


class Model(Section, frozen=True, kw_only=True):
    """A spec with a factory or its own loss runs that code, in `plan` too. Run only specs that you
    trust.
    """

    kind: Literal["auto", "trees", "linear", "mlp", "cnn", "seq2point"] | None = None
    """`"linear"`, `"mlp"` (ReLU), `"cnn"` (convolutions of width 5 with 16 and 32 channels, each
    pooled by 2, then dense layers) or `"seq2point"` (convolutions of widths 9 and 5 with 16
    channels along a window, then dense layers). See [models](models.md).

    Default: `"linear"`; `"mlp"` with `hidden`
    """
    hidden: Annotated[tuple[Count, ...], Meta(description="a list of layer widths")] | None = None
    """The widths of the dense layers of `"mlp"`, `"cnn"` and `"seq2point"`.

    Default: 64, one layer
    """
    factory: Function | None = None
    """`"file.py:name"`, in place of `kind`: returns any `nn.Module`. It is given `input_shape` and
    `outputs` if it names them.
    """
    init: File | None = None
    """The folder of an earlier run, whose model this one starts from. That run's ε is [carried
    over](budget.md).
    """
    loss: (
        Annotated[
            str,
            Meta(
                pattern=r"^(cross_entropy|mse|mae|[^\x00]+\.py:\w+)$",
                description='"cross_entropy", "mse", "mae" or "file.py:name"',
            ),
        ]
        | None
    ) = None
    """Also `"mae"`, or `"file.py:name"`: a function of `(output, target)` for one client's batch.
    It gets the target in its own units. `"mse"` has no factor ½.

    Default: `"cross_entropy"` or `"mse"`, by task
    """

    @property
    def has_own_loss(self) -> bool:
        return ":" in (self.loss or "")
