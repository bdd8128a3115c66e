"""What a rule is, and what it may look at."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hushfed.spec.schema import Spec


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known beyond the spec. A rule stays silent on what is not known yet."""

    given_data: bool = False
    serving: bool = False
    rehearsal: bool = False  # Asked of `serve`.
    clients: int | None = None
    eligible: int | None = None
    resumes_format_1: bool = False  # The run goes on as it began.
    ledger_order: int | None = None  # Of the population's Rényi filter.
    ledger_room: float = math.inf  # That filter's whole bound.
    ledger_aborts: float = 1.0  # The chance of any abort that the population's δ pays for.
    tested: bool | None = None
    task: str | None = None
    learning_buffers: tuple[str, ...] = ()
    needs_batches: bool = False
    scorable: bool = True  # Each row has one label or one amount.
    noise_exists: bool = True
    first_round_epsilon: float = 0.0
    filter_admits_a_round: bool = True
    abort_cost_fits: bool = True
    group_hides: bool = True
    batches_fit: bool = True
    words_fit: bool = True


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`why` and `fix` are format strings over `spec`, `facts` and the population's `size`."""

    code: str
    applies: Callable[[Spec, Facts], object]
    why: str
    fix: str


def size_of(spec: Spec, facts: Facts) -> int | None:
    return spec.population.size or facts.clients


def is_sampled(spec: Spec) -> bool:
    return spec.training.sampling != "all"


def exceeds(value: float | None, limit: float | None) -> bool:
    return value is not None and limit is not None and value > limit
