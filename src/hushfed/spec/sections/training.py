"""How rounds, local training and aggregation go."""

import math
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from hushfed.spec.sections.keys import (
    Clip,
    Count,
    Flag,
    Hook,
    Positive,
    Section,
    Share,
    Text,
    name_or_hook,
)

MAX_ROUNDS = 1_000_000
MAX_CHANGES = 8

Origin = Annotated[
    str,
    Meta(
        pattern=r"^[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]-]+$",
        description="an origin in lower case and without a path, such as https://app.example.org",
    ),
]
Decay = Literal["constant", "linear", "cosine"]


def decay_factor(schedule: Decay, progress: float) -> float:
    """The share of a learning rate that is left when `progress` of the run has gone by."""
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[schedule]


class Training(Section, frozen=True, kw_only=True):
    rounds: Annotated[
        int, Meta(ge=1, le=MAX_ROUNDS, description=f"a whole number from 1 to {MAX_ROUNDS:,}")
    ] = 100
    """The number of rounds. The run stops earlier if its privacy budget is spent."""
    algorithm: Hook | None = None
    """An [algorithm of your own](guides/extending.md#an-algorithm), in place of FedAvg."""
    update: Hook | None = None
    """A [client update of your own](guides/extending.md#a-clients-update), in place of local
    training.
    """
    sampling: Literal["poisson", "fixed", "all", "check-in"] = "all"
    """`"poisson"` invites each client independently at the rate cohort / population. `"fixed"`
    invites exactly `cohort`. `"all"` invites every client, and ignores `cohort`. With `"check-in"`
    a round stays open until the first `cohort` eligible units have turned up, for devices that are
    mostly asleep.

    Default: `"all"`; `"poisson"` with a `cohort`
    """
    cohort: Count | None = None
    """Clients invited to a round."""
    min_cohort: Annotated[int, Meta(ge=0, description="a whole number of at least 0")] = 1
    """A round with fewer updates is aborted.

    Default: `1`; 0 under `[privacy]`
    """
    min_examples: Count = 1
    """A client with fewer rows never trains. [DP-SGD](mechanisms.md#the-example-as-unit) needs it,
    since it sets the rate at which rows are sampled. With `privacy.unit = "person-at-site"` it
    counts persons, and so does `batch_size`.
    """
    max_participations: Count | None = None
    """The most rounds that one client is invited to."""
    local_epochs: Count = 1
    """Passes over a client's rows in a round."""
    batch_size: Count | Literal["full"] = 32
    """Rows in a local step, or `"full"`. Under [DP-SGD](mechanisms.md#the-example-as-unit), the
    expected batch of a client with `min_examples` rows.
    """
    optimizer: Annotated[str, name_or_hook("sgd", "adam", "adamw")] = "sgd"
    """The clients' optimiser. [One of your own](guides/extending.md#optimisers) brings its own
    learning rate. Its state is reset in each round.
    """
    lr: Annotated[float, Meta(ge=0, le=1e30, description="a number from 0 to 1e30")] = 0.1
    """The local learning rate.

    Default: `0.1`; 0.001 for Adam and AdamW
    """
    schedule: Decay = "constant"
    """Keeps `lr` constant, or gives it a `"linear"` or `"cosine"` decay towards 0, over the rounds
    after the warm-up. The rate stays the same within a round.
    """
    warmup_rounds: Annotated[
        int, Meta(ge=0, le=MAX_ROUNDS, description=f"a whole number from 0 to {MAX_ROUNDS:,}")
    ] = 0
    """The number of rounds over which the learning rate rises linearly. It reaches `lr` in the
    round after them.
    """
    weight_decay: Annotated[float, Meta(ge=0, le=1e30, description="a number from 0 to 1e30")] = 0.0
    """As in `torch.optim`: SGD and Adam add it to the gradient, and AdamW shrinks the weights
    directly. It is part of a client's update, and is clipped with it.

    Default: `0.0`; 0.01 for AdamW
    """
    momentum: Share = 0.0
    """The momentum of the clients' SGD."""
    proximal: Annotated[float, Meta(ge=0, le=1e30, description="a number from 0 to 1e30")] = 0.0
    """FedProx's μ: adds μ/2 times the squared distance from the round's starting weights to each
    client's loss, which limits its drift. It changes nothing where a client takes one step per
    round.
    """

    def in_round(self, number: int) -> "Training":
        """With that round's learning rate as a constant one."""
        number, warmup = min(max(number, 1), self.rounds), self.warmup_rounds
        if number <= warmup:
            factor = number / (warmup + 1)
        else:
            factor = decay_factor(self.schedule, (number - 1 - warmup) / (self.rounds - warmup))
        return replace(self, lr=self.lr * factor, schedule="constant", warmup_rounds=0)


class Server(Section, frozen=True, kw_only=True):
    """The server treats the mean update as a negative gradient. The defaults are FedAvg."""

    optimizer: Annotated[str, name_or_hook("sgd", "adam", "yogi")] = "sgd"
    """`"sgd"` is FedAvg, and `"adam"` and `"yogi"` are FedAdam and FedYogi, both with bias
    correction. [An optimiser of your own](guides/extending.md#optimisers) uses no other key of this
    section but `schedule`.
    """
    lr: Annotated[float, Meta(ge=0, le=1e30, description="a number from 0 to 1e30")] = 1.0
    """The server's learning rate.

    Default: `1.0`; 0.01 for Adam and Yogi
    """
    schedule: Decay = "constant"
    """Keeps `lr` constant, or gives it a `"linear"` or `"cosine"` decay towards 0 over
    `training.rounds`.
    """
    momentum: Share = 0.0
    """SGD's momentum, or β₁.

    Default: `0.0`; 0.9 for Adam and Yogi
    """
    beta2: Share = 0.99
    """β₂ of Adam and Yogi."""
    tau: Positive = 1e-3
    """Added to the root of the second moment."""


class Schedule(Section, frozen=True, kw_only=True):
    """A [schedule](mechanisms.md#a-schedule) changes the cohort or the noise in rounds that are
    fixed in advance.
    """

    from_round: Annotated[
        tuple[Count, ...],
        Meta(
            min_length=1, max_length=MAX_CHANGES, description=f"a list of 1 to {MAX_CHANGES} rounds"
        ),
    ]
    """Up to 8 rounds, in rising order from 2, in which something changes."""
    cohort: Annotated[tuple[Count, ...], Meta(description="a list of cohort sizes")] | None = None
    """The cohort from each of those rounds on. Until the first, it is `training.cohort`."""
    noise: (
        Annotated[
            tuple[Annotated[float, Meta(ge=0.01, le=100)], ...],
            Meta(description="a list of factors from 0.01 to 100"),
        ]
        | None
    ) = None
    """The noise from each of those rounds on, as a factor of the first round's, from 0.01 to 100.
    """


class Controller(Section, frozen=True, kw_only=True):
    """A [controller](mechanisms.md#the-controller) grows the cohort in response to the noised
    results.
    """

    max_cohort: Count
    """The cohort may grow from `training.cohort` to this."""


class Run(Section, frozen=True, kw_only=True):
    """These change speed, and never a result beyond rounding. They may change on `--resume`."""

    engine: Literal["auto", "factored", "fused", "batched", "loop"] = "auto"
    """`"loop"` is the reference and takes any module. `"batched"` runs one traced step for a block
    of clients. `"fused"` and `"factored"` are for dense and convolutional networks. A model that an
    [engine](engines.md) cannot take falls back, and `plan` says why.
    """
    threads: Annotated[int, Meta(ge=1, le=1024, description="1 to 1,024 threads")] | None = None
    """Threads that train clients.

    Default: every core
    """
    device: Literal["cpu", "cuda"] = "cpu"
    """Where to train: `"cpu"`, or `"cuda"`, which is [untested](engines.md#cuda)."""
    backend: Literal["local", "ray"] = "local"
    """`"local"` trains on this machine. `"ray"` trains on a cluster, and needs the extra
    `hushfed[ray]`.
    """
    address: Text | None = None
    """The Ray cluster to join. Without it, a private one runs on this machine."""
    evaluate_every: Count | None = None
    """Rounds between measurements on the test data.

    Default: about 20 times a run
    """
    keep_checkpoints: Annotated[int, Meta(ge=0, le=1000, description="0 to 1,000")] | None = None
    """How many earlier checkpoints are kept, to [go back to](run-folder.md#going-back).

    Default: `8` under `serve`, and none in a simulation
    """
    tensorboard: Flag = False
    """Also writes the round log for [TensorBoard](guides/python.md#watching-a-run), to
    `tensorboard/` in the run's folder. It needs the extra `hushfed[tensorboard]`, and is outside
    the guarantee.
    """


class Aggregation(Section, frozen=True, kw_only=True):
    """The weighted sum of the updates is divided by their total weight. Under `[privacy]` it is
    divided by the planned cohort size, however many answered.
    """

    rule: Literal["mean", "median", "trimmed_mean"] = "mean"
    """How updates are combined. The default is the mean. `"median"` and `"trimmed_mean"` are
    [robust](guides/remedies.md#robust-rules) and give each client one vote, whatever the
    `weighting`. Under every rule, an update that is not finite is rejected.
    """
    trim: Annotated[
        float, Meta(ge=0, lt=0.5, description="a number of at least 0 and below 0.5")
    ] = 0.1
    """For `"trimmed_mean"`: the share of the values removed at each end, rounded down."""
    buckets: (
        Annotated[int, Meta(ge=3, le=10_000, description="a whole number from 3 to 10,000")] | None
    ) = None
    """For a robust rule under `[secure_aggregation]`: each cohort is split at random into this many
    buckets, and the rule compares their means. An update is then hidden only among those of its
    bucket.
    """
    weighting: Literal["equal", "examples", "capped"] = "examples"
    """A client's weight, applied after the clip: its number of `"examples"`, `"equal"` for all, or
    `"capped"`, which is min(examples / cap, 1).

    Default: `"examples"`; `"equal"` under `[privacy]`
    """
    cap: Positive | None = None
    """For `"capped"`: the number of examples at which a client gets full weight."""
    clip: Clip | Literal["adaptive"] | None = None
    """The largest L2 norm of one unit's update, or [`"adaptive"`](mechanisms.md#adaptive-clipping).
    Without `[privacy]` it guarantees nothing.
    """
    initial_clip: Clip = 0.1
    """Where an adaptive clip starts."""
    clip_quantile: Annotated[float, Meta(gt=0, lt=1, description="a number between 0 and 1")] = 0.5
    """The share of updates that an adaptive clip aims to leave unclipped."""

    @property
    def robust(self) -> bool:
        return self.rule != "mean"


Seconds = Annotated[float, Meta(ge=0.1, le=1e7, description="0.1 to 1e7 seconds")]


class Deployment(Section, frozen=True, kw_only=True):
    """The timers of [`serve`](guides/deployment.md). A simulation ignores them, and they may change
    when the coordinator is started again.
    """

    round_seconds: Seconds = 600.0
    """The deadline for the clients to fetch the model, train and upload, and again for each phase
    of secure aggregation. A place in a check-in round is kept for this long.
    """
    idle_seconds: Seconds = 30.0
    """A round does not wait for a client that has been silent for this long. One that is training
    is not silent. It is also the deadline for taking up an invitation.
    """
    pace_seconds: Seconds = 1.0
    """Clients of check-in rounds are told to come back so that a round fills in about this time."""
    max_weight: Positive = 1e6
    """The most rows that a client may claim as its weight, where the coordinator sees it."""
    log_days: Annotated[float, Meta(ge=0, le=36500, description="0 to 36,500 days")] = 30.0
    """How long the coordinator keeps its log of who joined, withdrew or was refused."""
    origins: tuple[Origin, ...] = ()
    """The web pages that may act as [clients](javascript.md#browsers), such as
    `["https://app.example.org"]`. Requests from any other page are refused.
    """
