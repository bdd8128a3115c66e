"""What all of a search's trials cost together, and what that figure leaves out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from hushfed.errors import RunError
from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.claim import Claim
from hushfed.privacy.costs import Aborts, Cost, gathered
from hushfed.privacy.events import Adjacency
from hushfed.privacy.second_accountant import (
    NoAnswerError,
    opinion_of,
    recount_aborts,
    recount_known,
    recount_secret,
)
from hushfed.privacy.statement import Statement, state
from hushfed.report.wording import count
from hushfed.studies.trials import Trial

MOST_EVENTS_CHECKED = 32  # The second accountant holds a grid of tens of megabytes for each.
Runs = Counter[tuple[Claim, int]]  # How many there are with each claim and number of rounds.


class Price(Struct, frozen=True, kw_only=True):
    """The `privacy` object of sweep.json."""

    epsilon: float
    epsilon_cohort_known: float
    epsilon_inherited: float | None
    delta: float
    unit: str
    adjacency: Adjacency
    trust: str
    amplified: bool
    rehearsal: bool
    runs_composed: int
    epsilon_recomputed: float | None  # None where the second accountant cannot check.


class Bill(Struct, frozen=True, kw_only=True):
    """The costs are the search's own. The price includes a starting model's."""

    price: Price
    statement: Statement  # Its noise and its rate are only one trial's.
    cost: Cost
    cost_cohort_known: Cost


def bill_for(attempts: Iterable[Trial], folds: int, rehearsal: bool) -> Bill | None:
    """Each attempt counts at its planned length, also one that diverges or is killed."""
    if not (runs := _worst_units_runs(list(attempts), folds)):
        return None
    claim, rounds = next(iter(runs))
    before, before_known, delta = claim.before, claim.before_cohort_known, claim.delta
    secret = tuple(part for (c, length), n in runs.items() for part in c.cost(length) * n)
    known = tuple(part for (c, length), n in runs.items() for part in _known(c, length) * n)
    # Aborts that fit in δ for each trial may not fit for all, and then sampling earns nothing.
    hidden = epsilon_of(before + secret, delta) <= epsilon_of(before + known, delta)
    cost = secret if hidden else known
    epsilon, epsilon_known = (
        epsilon_of(before + cost, delta),
        epsilon_of(before_known + known, delta),
    )
    _second_opinion(before_known + _recounted(runs, hidden=False), delta, epsilon_known)
    adjacencies = {c.adjacency(length) for c, length in runs}
    zeroed = "zero-out" in adjacencies or (not hidden and any(c.min_cohort for c, _ in runs))
    statement = replace(
        state(claim, rounds, rehearsal, None),
        epsilon=epsilon,
        epsilon_cohort_known=epsilon_known,
        adjacency="zero-out" if zeroed else claim.event.adjacency,
        amplified=hidden and any(c.claims_amplification(length) for c, length in runs),
        sampling=", ".join(sorted({c.event.sampling for c, _ in runs})),
        charges=sum(length * n for (_, length), n in runs.items()),
        participations=sum(c.most_participations(length) * n for (c, length), n in runs.items()),
    )
    stated = asdict(statement)
    price = Price(
        epsilon_recomputed=_second_opinion(before + _recounted(runs, hidden), delta, epsilon),
        runs_composed=runs.total(),
        **{name: stated[name] for name in Price.__struct_fields__ if name in stated},
    )
    return Bill(price=price, statement=statement, cost=cost, cost_cohort_known=known)


def _worst_units_runs(attempts: list[Trial], folds: int) -> Runs:
    """At least those of any one unit, which trains in every trial but its own fold's."""
    by_fold: list[Runs] = [Counter() for _ in range(folds)]
    for trial in attempts:
        if trial.terms.claim:
            by_fold[trial.fold][trial.terms.claim, trial.terms.rounds] += 1
    every = sum(by_fold, Runs())
    return Counter({run: n - min(own[run] for own in by_fold) for run, n in every.items()})


def _known(claim: Claim, rounds: int) -> Cost:
    return claim.cost_cohort_known(rounds, claim.most_participations(rounds))


def _recounted(runs: Runs, hidden: bool) -> Cost:
    """The same accounts, with none of the claims' arithmetic."""
    parts: list[Cost] = []
    for (claim, rounds), times in runs.items():
        account = claim.cost(rounds) if hidden else _known(claim, rounds)
        releases = tuple(part for part in account if not isinstance(part, Aborts))
        if releases == _known(claim, rounds):
            again = recount_known(claim, rounds, claim.most_participations(rounds))
        else:
            again = recount_secret(claim, rounds)
        if hidden and claim.claims_amplification(rounds):
            again += recount_aborts(claim, rounds)
        parts += [again] * times
    return tuple(part for cost in parts for part in cost)


def _second_opinion(cost: Cost, delta: float, stated: float) -> float | None:
    if len(gathered(cost)[0]) > MOST_EVENTS_CHECKED:
        return None
    try:
        opinion = opinion_of(cost, delta, stated)
    except NoAnswerError:
        return None
    if not opinion.allows(stated):
        raise RunError(
            f"The second accountant finds ε = {opinion.epsilon:.4f} for this search, above the "
            f"first one's {stated:.4f}, so nothing was trained. Please report this as a bug."
        )
    return opinion.epsilon


def sentences(bill: Bill | None) -> Iterator[str]:
    if bill is None:
        yield (
            "No privacy is claimed: the spec has no [privacy] section. Settings that were chosen "
            "here are outside the ε of any later run on the same data."
        )
        return
    price = bill.price
    first, *rest = bill.statement.sentences()
    runs = count(price.runs_composed, "run")
    yield f"One {price.unit} trains in up to {runs}, so the trials' models together cost {first}"
    yield from rest
    if price.epsilon_recomputed is None:
        yield "The second accountant could not check this ε."
    yield (
        "The validation scores are exact, so they, the ranking and the choice of the best spec are "
        "outside this ε and any other. So is the split into folds, which counts as public."
    )
    yield (
        "The Papernot–Steinke discount does not apply: it needs a random number of trials of which "
        "only the best is shown, and this is a fixed grid with its whole table."
    )
    yield "Training the best spec is one more run, whose cost comes on top."
    if price.rehearsal:
        yield "With a seed, ε is only what the search would cost without it. No ledger is charged."
