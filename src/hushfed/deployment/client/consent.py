"""A client reads the terms, works their guarantee out itself, and holds them to its limits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fact

from msgspec.structs import asdict, replace

from hushfed.coordination.client_view import portable
from hushfed.deployment.client.lifetime import lifetime_epsilon
from hushfed.deployment.client.state import Entry, Spent
from hushfed.deployment.protocol.outline import Outline
from hushfed.deployment.protocol.terms import Terms, outline_of, read_terms
from hushfed.deployment.protocol.wire import CheatError
from hushfed.errors import InputError, RunError, SpecError
from hushfed.privacy.aborts import allows_for_aborts
from hushfed.privacy.calibration import with_multiplier
from hushfed.privacy.claim import Hiding
from hushfed.privacy.conformance import has_the_stages
from hushfed.privacy.statement import Statement, rounded_up, state
from hushfed.report.wording import NO_GUARANTEE, count
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure_sum import secure_figures
from hushfed.runs.folder import digest
from hushfed.secagg.sizing import policy_of, size_group
from hushfed.spec.rules import refuse
from hushfed.spec.schema import Data
from hushfed.spec.stages import StageName, stage_rounds

USUAL_DELTA = 1e-5
CHECKED = ("run", "privacy", "stages", "helper")
LEAST_GROUP = 3  # Either client of a sum of two can subtract its own update, and read the other's.


@dataclass(frozen=True, kw_only=True)
class Limits:
    accept_rehearsal: bool = False
    max_epsilon: float | None = None
    max_delta: float | None = None
    require_secure_aggregation: bool = False
    min_group: int | None = None
    require_own_noise: bool = False
    has_peers: bool = False
    helper_key: bytes | None = None

    def __post_init__(self) -> None:
        if self.min_group is not None and not self.min_group >= 2:
            raise InputError(f"A sum has at least 2 clients, and min_group is {self.min_group}.")

    @property
    def any_given(self) -> bool:
        """Accepting a rehearsal is a permission, and the peers are a means, so neither counts."""
        bounded = self.max_epsilon is not None or self.max_delta is not None
        return bounded or self.least_group > 0 or self.require_own_noise

    @property
    def delta(self) -> float:
        return USUAL_DELTA if self.max_delta is None else self.max_delta

    @property
    def least_group(self) -> int:
        """The fewest clients in any sum that this client enters. 0 allows an unmasked update."""
        return self.min_group or (LEAST_GROUP if self.require_secure_aggregation else 0)


@dataclass(frozen=True)
class Agreement:
    terms: Terms
    plan: Plan
    rounds: int
    statement: Statement | None
    outline: Outline
    hash: str

    @staticmethod
    def of(text: bytes, pinned: bool = False) -> "Agreement":
        """Terms of format 1 are held to today's rules, unless this client `pinned` them then."""
        terms, shown = read_terms(text)
        plan = _plan_of(terms, pinned and terms.run_format == 1)
        rounds, claim = plan.affordable(terms.spec.training.rounds), plan.claim
        if not rounds:
            raise CheatError("plans too little noise for even one round within the stated ε")
        statement = state(claim, rounds, terms.is_rehearsal, None) if claim else None
        own = outline_of(terms)
        if unknown := set(shown.requires) - set(own.requires):
            raise RunError(f"The run requires {min(unknown)[:80]!r}. Upgrade hushfed.")
        if any(getattr(own, part) != getattr(shown, part) for part in CHECKED):
            raise CheatError("shows other clients a guarantee that its own spec does not give")
        return Agreement(terms, plan, rounds, statement, own, digest(text))

    def as_spent(self, sent_anything: bool = True) -> Spent:
        """The whole of what was accepted, however few of its rounds this client joined."""
        claim, terms = self.plan.claim, self.terms
        spent = Spent(terms=self.hash, name=terms.spec.name, run=terms.run, cost=())
        has_other_devices = claim is not None and claim.unit in ("account", "person")
        if not (sent_anything or has_other_devices):
            return spent
        if claim is None or self.terms.is_rehearsal:
            return replace(spent, cost=None)
        cost = claim.cost_cohort_known(self.rounds, claim.most_participations(self.rounds))
        return replace(spent, cost=cost, unit=claim.unit, adjacency=claim.adjacency(self.rounds))

    def lifetime(self, earlier: Sequence[Spent], limits: Limits) -> float | None:
        """The ε of this run and the earlier ones. None where nothing was sent in those."""
        if all(run.cost == () for run in earlier):
            return None
        return lifetime_epsilon([*earlier, self.as_spent()], limits.delta)

    def of_stage(self, name: StageName | None) -> "Agreement":
        """What one stage's rounds are held to, or with no name the run's own."""
        if name is None:
            return self
        claim = self.plan.claim
        if name not in stage_rounds(self.plan.spec) or (
            claim and not claim.pays_for(name, self.rounds)
        ):
            raise CheatError(f"asks for a stage, {name!r}, that the plan does not pay for")
        plan = self.plan.of_stage(name)
        return replace_fact(self, plan=plan, rounds=plan.spec.training.rounds)

    def spent(self, entries: list[Entry]) -> float | None:
        """The ε of what this client has sent, for someone who knows when it took part."""
        if (claim := self.plan.claim) is None:
            return None
        charges = {entry.charge for entry in entries if entry.stage is None}
        stages = {entry.stage for entry in entries}
        before = replace(claim, stages=tuple(s for s in claim.stages if not s.held_out))
        # Under correlated noise an update also moves the releases of all later rounds.
        correlated = self.plan.spec.privacy and self.plan.spec.privacy.noise == "blt"
        last = self.rounds if correlated else max(charges, default=1)
        trained = stages - {"evaluate"} and before.epsilon_cohort_known(last, len(charges))
        return max(
            trained or 0.0, claim.held_out_epsilon(self.rounds) if "evaluate" in stages else 0.0
        )

    @property
    def cohort_shown(self) -> str | None:
        """How others than the coordinator learn of the cohorts that the headline ε keeps secret."""
        found = self.statement
        if found and found.amplified and found.secure_aggregation:
            return "secure aggregation shows each cohort to its members"
        if found and found.amplified and found.sampling == "fixed":
            return "the places in a fixed cohort that some clients hold tell them about the others"
        if found and found.inherits_amplification:
            return "this client cannot tell who saw the starting model's cohorts"
        return None

    @property
    def epsilon(self) -> float | None:
        """The one that holds against the run's other clients too."""
        if (found := self.statement) is None:
            return None
        return max(found.epsilon, found.epsilon_cohort_known if self.cohort_shown else 0.0)

    def lines(self, limits: Limits, earlier: Sequence[Spent] = ()) -> Iterator[str]:
        spec = self.terms.spec
        for label, text in (
            ("Run", spec.name),
            ("Purpose", spec.purpose),
            ("Basis", spec.authorization),
        ):
            yield f"{label}: {' '.join((text or '').split())}"  # It cannot pass for a line of ours.
        read = " ".join(", ".join(_columns_read(spec.data)).split())
        yield f"Reads: {read}. The rows stay on this machine."
        seen = "masked, within a sum" if spec.secure_aggregation else "unmasked"
        rounds = count(self._most_answers(), "round")
        yield f"Sends: {'; '.join(self._sent())}. It sends them in up to {rounds}, {seen}."
        if hiding := secure_figures(self.plan, None, self.terms.run_format == 1):
            yield from (f"Hiding: {sentence}" for sentence in hiding.sentences())
        if hiding and not spec.uses_helper:
            least = max(policy_of(spec, self.plan.population).least, limits.least_group)
            yield (
                "Hiding: A smaller group withstands less. "
                f"This client enters no sum of fewer than {least:,} clients."
            )
        if self.epsilon is not None and self.cohort_shown:
            yield (
                f"Privacy: Count on ε = {rounded_up(self.epsilon)}, the figure against those who "
                f"know the cohorts, since {self.cohort_shown}."
            )
        for sentence in self.statement.sentences() if self.statement else [NO_GUARANTEE]:
            yield f"Privacy: {sentence}"
        if self.statement and self.statement.trust == "central":
            yield "Privacy: This client cannot check that the coordinator adds the noise."
        elif self.statement:
            yield (
                "Privacy: The coordinator sees how long this client's answers take. No ε covers "
                "that, and the time can hint at the number of rows."
            )
        if (total := self.lifetime(earlier, limits)) is not None:
            yield f"Privacy: {_in_all(total, limits)}"

    def _most_answers(self) -> int:
        """A client trains or evaluates, unless it holds units of both kinds."""
        most = {stage.name: stage.participations for stage in self.outline.stages}
        evaluating, privacy = most.pop("evaluate", 0), self.terms.spec.privacy
        if privacy and privacy.is_within_clients:
            return sum(most.values()) + evaluating
        return max(sum(most.values()), evaluating)

    def _sent(self) -> Iterator[str]:
        spec = self.terms.spec
        options, privacy = spec.aggregation, spec.privacy
        if spec.scaling or spec.task_is_statistics:
            yield "counts and sums over its columns"
        if not spec.task_is_statistics:
            yield "a model update"
        if privacy and privacy.evaluate:
            yield "counts and sums of how the final model does on held-out rows"
        if options.weighting != "equal" and (not privacy or privacy.is_within_clients):
            at_site = privacy and privacy.unit == "person-at-site"
            yield f"its number of {'persons' if at_site else 'rows'}"
        # A masked vector carries it for the exact sum, which a central coordinator sees.
        masked = spec.secure_aggregation and self.statement and self.statement.trust == "central"
        if options.clip == "adaptive" or (options.clip and (masked or not spec.privacy)):
            yield "whether it was clipped"
        if spec.evaluation:
            yield "scores on held-out rows"

    def unmet(self, limits: Limits, earlier: Sequence[Spent] = ()) -> Iterator[str]:
        found, secure = self.statement, self.terms.spec.secure_aggregation
        signed = secure is not None and secure.signed
        if self.terms.is_rehearsal and not limits.accept_rehearsal:
            yield (
                "This run is a rehearsal: the coordinator knows the seed of all its noise, so "
                "nothing is private. With test data, join it with --accept-rehearsal."
            )
        yield from self._over_budget(limits)
        if limits.max_epsilon is not None:
            total = self.lifetime(earlier, limits)
            if total is not None and not total <= limits.max_epsilon:
                yield f"{_in_all(total, limits)} --max-epsilon bounds that total."
        if limits.least_group and not secure:
            flag = "--min-group" if limits.min_group else "--require-secure-aggregation"
            yield f"{flag} is set, and this run has none of the secure aggregation that it needs."
        elif limits.least_group and (smallest := self._smallest_sum()) < limits.least_group:
            key = "cohort" if self.terms.spec.uses_helper else "min_cohort"
            yield (
                f"This run unmasks a sum of {smallest:,} clients, and --min-group is "
                f"{limits.least_group:,}. Ask the operator to raise training.{key}."
            )
        yield from self._wrong_helper(limits.helper_key)
        shared = found and found.trust == "distributed" and not self.terms.spec.helper_adds_noise
        if limits.require_own_noise and (not found or found.rehearsal or found.trust == "central"):
            yield "--require-own-noise is set, and clients add no secret noise in this run."
        elif limits.require_own_noise and shared and not signed:
            yield (
                "--require-own-noise is set, and this run's noise is shared among clients whom the "
                "coordinator could invent. It needs secure_aggregation.signed."
            )
        if limits.has_peers and not signed:
            yield "--peers is given, and this run's secure aggregation is not signed."
        if signed and not limits.has_peers:
            yield (
                "This run's secure aggregation is signed. Give --peers, a file with the line that "
                "each client's `join --identity` prints."
            )

    def _smallest_sum(self) -> int:
        if self.terms.spec.uses_helper:
            return min(stage.cohort for stage in self.outline.stages)
        sizing = size_group(self.plan.group_size, policy_of(self.terms.spec, self.plan.population))
        return sizing.floor if sizing else 0

    def _wrong_helper(self, key: bytes | None) -> Iterator[str]:
        """The key in the terms only shows a mix-up. A seed is never sealed to it."""
        if not self.terms.spec.uses_helper:
            if key:
                yield "--helper is given, and this run has no helper to hide the update."
        elif key is None:
            yield (
                "This run's secure aggregation has a helper. Give --helper, the helper.json that "
                "its own operator hands out. Never take that file from the coordinator."
            )
        elif key != self.terms.helper:
            yield "This run has another helper than --helper. Ask both operators which is right."

    def _over_budget(self, limits: Limits) -> Iterator[str]:
        if limits.max_epsilon is None and limits.max_delta is None:
            return
        found, epsilon = self.statement, self.epsilon
        if found is None or epsilon is None or found.rehearsal:
            flag = "--max-delta" if limits.max_epsilon is None else "--max-epsilon"
            yield f"{flag} is set, and this run has no privacy guarantee."
            return
        if limits.max_epsilon is not None and not epsilon <= limits.max_epsilon:
            over = f"This run costs ε = {rounded_up(epsilon)}, over --max-epsilon."
            known = f"That is the ε for known cohorts, since {self.cohort_shown}."
            yield f"{over} {known}" if self.cohort_shown else over
        if not found.delta <= limits.delta:
            yield f"This run's ε is at δ = {found.delta:g}, over --max-delta."


def _columns_read(data: Data) -> list[str]:
    if not (data.features or data.target):
        return ["the arrays x and y"]
    roles = (data.target, data.segment, *data.time_columns, data.person, data.account)
    return list(dict.fromkeys([*(data.features or ()), *filter(None, roles)]))


def _in_all(total: float, limits: Limits) -> str:
    if math.isinf(total):
        return (
            "With the earlier runs that this client joined, there is no joint guarantee: one has "
            "none, or their units, adjacencies or kinds of noise do not compose."
        )
    return (
        f"With the earlier runs that this client joined, ε = {rounded_up(total)} at "
        f"δ = {limits.delta:g} against those who know the cohorts. That total holds against the "
        "coordinator only if each run's own ε does."
    )


def _plan_of(terms: Terms, resumes_format_1: bool) -> Plan:
    spec, claim = terms.spec, terms.claim
    if (spec.seed is None) != (terms.noise_seed is None):
        raise CheatError("has a seed for the noise that its spec does not show, or the reverse")
    if spec != portable(spec):
        raise CheatError("names a file on this machine, or a setting that is this client's own")
    try:
        refuse(spec, replace_fact(terms.facts, resumes_format_1=resumes_format_1))
    except SpecError as error:
        raise CheatError(f"plans what hushfed refuses ({error})") from None
    plan = Plan(
        spec=replace(spec, seed=terms.noise_seed),
        population=spec.population.size or 0,
    )
    if (
        spec.secure_aggregation
        and not spec.uses_helper
        and not size_group(plan.group_size, policy_of(spec, plan.population))
    ):
        raise CheatError("plans groups that are too small to hide a client")
    own = plan.draft_claim(claim.inherited if claim else None)
    if own and claim and spec.privacy:
        # What calibration settles is taken as announced, and ε is then worked out from it.
        own = with_multiplier(own, spec.privacy.noise_multiplier or claim.event.multiplier)
        own = replace(own, hiding=Hiding.of(spec, bool(claim.hiding and claim.hiding.rounds_down)))
        steered = claim.filter if spec.controller else None
        own = replace(own, abort_probability=claim.abort_probability, filter=steered)
        own = replace(own, stages=claim.stages, blt=claim.blt)
        if not has_the_stages(claim, spec):
            raise CheatError("claims other stages than its own spec gives")
        if claim.has_rate_from_data and terms.run_format == 1:  # The same terms, under an old tag.
            own = replace(own, event=type(claim.event)(**asdict(own.event)))
        if not (resumes_format_1 or (allows_for_aborts(claim, spec) and claim.is_filtered_lineage)):
            raise CheatError("sets less aside for aborts or for the starting model than it must")
    if own != claim or (claim and spec.controller and not claim.filter):
        raise CheatError("claims another noise, sampling or unit than its own spec gives")
    return plan.continuing(claim) if claim else plan
