"""What is protected, and from whom."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import (
    Count,
    File,
    Flag,
    Positive,
    Section,
    Share,
)


class Privacy(Section, frozen=True, kw_only=True):
    """[Privacy](privacy.md) states the guarantee and its limits, and [Mechanisms](mechanisms.md)
    how each of these works. With an account or a person as unit, `data.holdout`, `training.cohort`,
    `training.min_examples` and `[population]` count whole units.
    """

    epsilon: Positive | None = None
    """The budget."""
    delta: Annotated[
        float, Meta(ge=1e-30, lt=1, description="a number from 1e-30 up to 1, such as 1e-5")
    ]
    """Keep it well below 1 / population."""
    noise_multiplier: (
        Annotated[float, Meta(ge=1e-3, le=1e6, description="a number from 0.001 to 1e6")] | None
    ) = None
    """The noise's deviation on a round's sum, divided by the clip. If absent, `rounds` spends
    `epsilon`. If given, the run stops before it passes any `epsilon`.

    Default: calibrated
    """
    amplification: Flag = True
    """Takes credit for sampling. With `false`, ε also holds against those who know the cohorts."""
    trust: Literal["central", "local"] = "central"
    """The coordinator adds the noise, so there is no guarantee against it. With `"local"`, each
    client adds its own.
    """
    unit: Literal["client", "account", "person", "example"] = "client"
    """What ε protects: one `"client"`, all the clients of one `"account"` or `"person"`, or one
    `"example"`.
    """
    noise: Literal["independent", "blt"] = "independent"
    """Or `"blt"`: correlated between rounds, for clients that cannot be sampled in secret."""
    min_separation: Count = 1
    """For `"blt"`: a client's rounds are at least this far apart."""
    ledger: File | None = None
    """A population's [budget](budget.md), which this run shares with others."""


class SecureAggregation(Section, frozen=True, kw_only=True):
    """The coordinator learns the sum of a round's updates, and no single one."""

    max_dropout: Share = 0.2
    """The share of a cohort that may drop out before the round is aborted."""
    max_corrupt: Share = 0.05
    """The share of a cohort that may side with the coordinator."""


class Evaluation(Section, frozen=True, kw_only=True):
    """Clients measure the model on their own rows."""

    max_loss: Positive = 10.0
    """A client's loss counts as at most this."""
