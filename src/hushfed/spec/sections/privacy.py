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

Unit = Literal["client", "account", "person", "person-at-site", "example"]
# The units of which a client holds many. It samples, clips and noises them itself.
WITHIN_CLIENTS = ("person-at-site", "example")


class Privacy(Section, frozen=True, kw_only=True):
    """[Privacy](privacy.md) states the guarantee and its limits, and [Mechanisms](mechanisms.md)
    how each of these works. With an account or a person as unit, `data.holdout`, `training.cohort`,
    `training.min_examples` and `[population]` count whole units.
    """

    epsilon: Positive | None = None
    """The privacy budget ε for the whole run. Lower is more private."""
    delta: Annotated[
        float, Meta(ge=1e-30, lt=1, description="a number from 1e-30 up to 1, such as 1e-5")
    ]
    """The δ of the guarantee. Keep it well below 1 / the number of units: `serve` and `publish`
    refuse a δ at or above that.
    """
    noise_multiplier: (
        Annotated[float, Meta(ge=1e-3, le=1e6, description="a number from 0.001 to 1e6")] | None
    ) = None
    """The standard deviation of the noise on a round's sum, divided by the clip. If you leave it
    out, it is calibrated so that the run spends `epsilon`. If you give both, the run stops before
    it exceeds `epsilon`.

    Default: calibrated
    """
    amplification: Flag = True
    """Uses amplification by sampling, which needs the cohorts to stay secret. With `false`, ε also
    protects a client's data from those who know the cohorts.
    """
    trust: Literal["central", "distributed", "local"] = "central"
    """Who adds the noise. With `"central"` the coordinator does, so there is no guarantee against
    it. With `"distributed"`, each client adds a share of it under [secure
    aggregation](secure-aggregation.md), or a helper and the coordinator each add all of it. With
    `"local"`, each client adds all of it.
    """
    unit: Unit | None = None
    """What ε protects: one `"client"`, all the clients of one `"account"` or `"person"`, one
    person's rows at a client that holds many persons (`"person-at-site"`), or one `"example"`.

    Default: `"person"` if `data.person` or an array names one, else `"account"` likewise, else
    `"client"`
    """
    noise: Literal["independent", "blt"] = "independent"
    """With `"blt"` the noise is correlated between rounds, as in DP-FTRL. Use it where clients
    cannot be sampled in secret.
    """
    min_separation: Count = 1
    """For `"blt"` and check-in rounds: a client's rounds are at least this far apart."""
    evaluate: Flag | None = None
    """Has the held-out units [score the final model](guides/tables.md#private-quality), at no
    further ε.

    Default: on where enough units are held out and the run allows it
    """
    ledger: File | None = None
    """A population's [budget](guides/budget.md), which this run shares with others."""

    @property
    def is_within_clients(self) -> bool:
        return self.unit in WITHIN_CLIENTS


class Scaling(Section, frozen=True, kw_only=True):
    """The rounds that [locate and scale the columns](guides/tables.md#the-private-scale) before
    training. The plan fills this section in where a run needs it.
    """

    rounds: Annotated[int, Meta(ge=1, le=8, description="a whole number from 1 to 8")] | None = None
    """The number of rounds. Each refines the histogram of the one before.

    Default: 1 to 5, by the population and ε
    """
    share: Annotated[float, Meta(ge=0.001, le=0.9, description="0.001 to 0.9")] | None = None
    """The share of the budget that these rounds spend, measured in μ² of Gaussian DP.

    Default: 0.04 to 0.9, by the population and ε
    """


class SecureAggregation(Section, frozen=True, kw_only=True):
    """The coordinator learns the sum of a round's updates, and no single one: see [Secure
    aggregation](secure-aggregation.md). `max_dropout` and `max_corrupt` are rounded down to whole
    clients.
    """

    protocol: Literal["secagg+", "helper"] = "secagg+"
    """`"secagg+"` is for clients that stay online. `"helper"` is for check-in rounds: it needs one
    message from each client, and [a second server](secure-aggregation.md#with-a-helper).
    `max_dropout`, `max_corrupt` and `signed` apply only to SecAgg+.
    """
    max_dropout: Share = 0.2
    """The share of a round's clients that may drop out before it is aborted."""
    max_corrupt: Share = 0.05
    """The share of a round's clients that may collude with the coordinator. A share above 0 allows
    for at least one client, unless `max_dropout` or the group's size lets a sum hold only two.
    """
    signed: Flag = False
    """Also withstands a coordinator who lies about keys or dropouts. It is for a few clients who
    have exchanged identities, and `max_corrupt` is then a share of them all.
    """
    bits: Literal[16, 32, 64] | None = None
    """The bits of each masked value. 16 halves the traffic, after a random rotation.

    Default: `32`; `64` where an upload has no bound
    """
    masks: Flag = True
    """With `false`, a simulation skips keys and masks, and keeps the sums, aborts and bytes.
    `serve` refuses that.
    """


class Evaluation(Section, frozen=True, kw_only=True):
    """Each client scores the model that it is sent on its own held-out rows. The scores travel
    with its update, and under `[privacy]` are noised and charged with it: see
    [Mechanisms](mechanisms.md#evaluation-on-the-clients).
    """

    max_loss: Positive = 4.0
    """A row's loss or error counts as at most this, on the scale that the model trains on."""
    window: Annotated[int, Meta(ge=1, le=1000, description="1 to 1,000 rounds")] = 5
    """How many of the latest rounds are pooled, which evens the noise out."""


class EarlyStopping(Section, frozen=True, kw_only=True):
    """Ends the run when a loss stops falling, and keeps the best model. Under `[privacy]` the
    rounds that were not run are charged all the same.
    """

    patience: Count = 10
    """The run stops after this many rounds without a lower loss."""
    watch: Literal["test", "public", "clients"] = "test"
    """Which loss to watch. `"test"` is that of the test data, `"public"` is the same but declares
    `data.test_path` to be public, and `"clients"` is the clients' under `[evaluation]`. Only the
    last two may steer a private run.
    """
