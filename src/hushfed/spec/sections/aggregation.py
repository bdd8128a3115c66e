"""How a round's updates become one."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import Clip, Positive, Section


class Aggregation(Section, frozen=True, kw_only=True):
    """The sum is divided by the weight that arrived. Under `[privacy]` it is divided by the planned
    cohort, whoever answered.
    """

    rule: Literal["mean", "median", "trimmed_mean"] = "mean"
    """Or `"median"` or `"trimmed_mean"`, which are [robust](remedies.md#robust-rules) and give
    each client one vote, whatever the `weighting`. Under every rule, an update that is not finite
    is rejected.
    """
    trim: Annotated[
        float, Meta(ge=0, lt=0.5, description="a number of at least 0 and below 0.5")
    ] = 0.1
    """For `"trimmed_mean"`: the share of the values removed at each end, rounded down."""
    buckets: (
        Annotated[int, Meta(ge=3, le=10_000, description="a whole number from 3 to 10,000")] | None
    ) = None
    """For a robust rule under `[secure_aggregation]`: each cohort is dealt into this many buckets,
    and the rule compares their means. An update is then hidden only among those of its bucket.
    """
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

    @property
    def robust(self) -> bool:
        return self.rule != "mean"
