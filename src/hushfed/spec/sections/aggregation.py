"""How a round's updates become one."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import (
    Clip,
    Positive,
    Section,
)


class Aggregation(Section, frozen=True, kw_only=True):
    """The sum is divided by the weight that arrived. Under `[privacy]` it is divided by the planned
    cohort, whoever answered.
    """

    rule: Literal["mean"] = "mean"
    """The only rule. An update that is not finite is rejected."""
    weighting: Literal["equal", "examples", "capped"] = "examples"
    """Or `"capped"`: min(examples / cap, 1), applied after the clip.

    Default: `"examples"`; `"equal"` under `[privacy]`
    """
    cap: Positive | None = None
    """For `"capped"`."""
    clip: Clip | Literal["adaptive"] | None = None
    """The largest L2 norm of one unit's update, or [`"adaptive"`](mechanisms.md#adaptive-clipping).
    Without `[privacy]` it guarantees nothing.
    """
    initial_clip: Clip = 0.1
    """Where an adaptive clip starts."""
    clip_quantile: Annotated[float, Meta(gt=0, lt=1, description="a number between 0 and 1")] = 0.5
    """The share of updates that an adaptive clip leaves whole."""
