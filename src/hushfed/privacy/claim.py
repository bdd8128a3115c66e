"""The guarantee that a run makes, as public terms from which every ε follows."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from hushfed.privacy.accounting import delta_of, divergences, epsilon_of, tolerable_aborts
from hushfed.privacy.blt import REFERENCE, Blt, squared_sensitivity
from hushfed.privacy.costs import (
    Aborts,
    Cost,
    Filtered,
    FixedOrder,
    Gaussian,
    Sampled,
    Skellam,
    either,
    fixed_order,
)
from hushfed.privacy.events import (
    LEAST_SKELLAM_STEPS,
    Adjacency,
    BltGaussian,
    Event,
    ExampleGaussian,
    FixedGaussian,
    PoissonGaussian,
    SkellamSum,
    StoredExampleGaussian,
)
from hushfed.spec.schema import Spec
from hushfed.spec.sections.privacy import WITHIN_CLIENTS, Unit
from hushfed.spec.stages import StageName


class Hiding(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_dropout: float
    max_corrupt: float
    signed: bool
    masks: bool  # False where a simulation skipped them.
    # Runs of format 1 store no such field. In them, a share of less than one client was none.
    rounds_down: bool = True
    protocol: Literal["secagg+", "helper"] = "secagg+"
    helper_noise: bool = False

    @staticmethod
    def of(spec: Spec, rounds_down: bool = False) -> "Hiding | None":
        if (options := spec.secure_aggregation) is None:
            return None
        return Hiding(
            max_dropout=options.max_dropout,
            max_corrupt=options.max_corrupt,
            signed=options.signed,
            masks=options.masks,
            rounds_down=rounds_down,
            protocol=options.protocol,
            helper_noise=spec.helper_adds_noise,
        )

    @property
    def collusion(self) -> str:
        """Who may side with the coordinator, in a group of any size."""
        if not self.max_corrupt:
            return "no client"
        clients = "the clients" if self.signed else "a round's clients"
        share = f"at most {100 * self.max_corrupt:g}% of {clients}"
        for_one = math.ceil(1 / max(self.max_corrupt, 1e-12) - 1e-9)
        few = "none" if self.rounds_down else "one, or none where a sum may hold only two"
        return f"{share} (of fewer than {for_one:,} that is {few})"

    @property
    def assumption(self) -> str:
        if self.protocol == "helper":
            invents = "" if self.helper_noise else ", and does not invent the rest of a batch"
            return f"it does not collude with the helper{invents}"
        helped = f"is helped by {self.collusion}"
        if self.signed:
            return f"it {helped}, and the clients' identities are genuine"
        return f"it follows the protocol, and {helped}"


class SecureFigures(Hiding, frozen=True, kw_only=True):
    """For a group of the planned size. Another size gets its own neighbours and threshold."""

    clients: int
    neighbours: int
    threshold: int
    corrupt: int
    dropouts: int
    bits: int | None
    step: float | None  # Each value is rounded to a multiple of this, at the first round's clip.
    client_bytes_up: int | None
    client_bytes_down: int | None  # Beside the model.

    @property
    def collusion(self) -> str:
        return super().collusion if self.corrupt else "no client"

    @property
    def withstood(self) -> str:
        if self.protocol == "helper":
            invented = "and" if self.helper_noise else "but not"
            return f"any dropout, {invented} a coordinator that invents the other clients"
        colluding, dropping = (f"{n:,}" if n else "none" for n in (self.corrupt, self.dropouts))
        return f"{colluding} colluding and {dropping} dropping out"

    @property
    def _singling_out(self) -> str:
        if self.helper_noise:
            return "If it invents the rest of a batch, the helper's noise still hides the client."
        if self.protocol == "helper":
            return (
                "By inventing the rest of a batch it can read one client's upload, since the "
                'helper adds noise only with privacy.trust = "distributed".'
            )
        return (
            "It may still single a client out, by comparing sums or by the model that it "
            "sends. Only noise that the clients add limits that."
        )

    def sentences(self) -> Iterator[str]:
        if self.masks:
            yield f"The coordinator sees sums and no single update, as long as {self.assumption}."
            yield self._singling_out
        else:
            yield (
                "The masks are skipped, so no update is hidden. Sums, aborts and bytes are those "
                "of the real protocol."
            )
        if self.protocol == "helper":
            yield f"The helper answers each round once, for at least {self.clients:,} uploads."
            yield "The coordinator cannot check that a client clipped."
            return
        yield (
            f"In a group of {self.clients:,}, each client has {self.neighbours:,} neighbours and a "
            f"threshold of {self.threshold:,}, which withstands {self.withstood}."
        )
        yield "It gives no ε by itself, and the coordinator cannot check that a client clipped."


Count = Annotated[int, Meta(ge=1)]
Trust = Literal["central", "distributed", "local"]


class _Terms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Stored in the ledger. A reader that skipped a term would misprice it, so none is skipped."""


class Phase(_Terms, frozen=True, kw_only=True):
    """A change that was fixed in advance. It goes by charges, so a lost round cannot shift it."""

    first_charge: Count
    event: Event


class Stage(_Terms, frozen=True, kw_only=True):
    """Rounds before or after the run's own. They are priced in full, run or not."""

    name: StageName
    rounds: Count
    event: Event
    after: Count = 1  # It is paid for, and may run, once the run is priced at so many charges.

    @property
    def held_out(self) -> bool:
        """Its units take part in no other round, so it composes with the rest in parallel."""
        return self.name == "evaluate"


class RenyiFilter(_Terms, frozen=True, kw_only=True):
    """Lets the sampling rate follow the releases. Its whole bound is spent from the first round."""

    order: Annotated[int, Meta(ge=2)]
    divergence: Annotated[float, Meta(ge=0)]
    most_charges: Count

    def share(self, event: Event) -> float:
        """How much of the bound one release takes."""
        if not (isinstance(event, PoissonGaussian) and self.divergence):
            return math.inf
        return float(divergences((Sampled(event, 1),), (self.order,))[0]) / self.divergence


class Inherited(_Terms, frozen=True, kw_only=True):
    """What the model that a run starts from has cost already, its own parents included."""

    ledger_head: str
    adjacency: Adjacency
    cost: Cost
    cost_cohort_known: Cost
    # A lineage's first child starts its Rényi filter. Later ones find the order in `cost`.
    order: Annotated[int, Meta(ge=2)] | None = None

    @property
    def is_amplified(self) -> bool:
        cost, known = (
            [part for part in parts if not isinstance(part, FixedOrder)]
            for parts in (self.cost, self.cost_cohort_known)
        )
        return cost != known


class Claim(_Terms, frozen=True, kw_only=True):
    event: Event  # Of the first charge.
    delta: Annotated[float, Meta(gt=0, lt=1)]
    budget: float | None = None
    amplification: bool = True
    max_participations: Count | None = None
    min_cohort: int = 0  # Above 0 wherever a round with central noise can abort.
    # A public ceiling on the chance that a round aborts.
    abort_probability: Annotated[float, Meta(ge=0, le=1)] = 0.0
    unit: Unit = "client"
    trust: Trust = "central"
    phases: tuple[Phase, ...] = ()
    filter: RenyiFilter | None = None
    inherited: Inherited | None = None
    hiding: Hiding | None = None
    stages: tuple[Stage, ...] = ()
    blt: Blt | None = None  # Of correlated noise, where they are not the reference's.

    @property
    def amplified(self) -> bool:
        sampled = isinstance(self.event, PoissonGaussian | FixedGaussian)
        return self.amplification and sampled and not self.invites_everyone

    @property
    def invites_everyone(self) -> bool:
        return all(event.rate == 1 for event in (self.event, *(p.event for p in self.phases)))

    @property
    def is_within_clients(self) -> bool:
        return self.unit in WITHIN_CLIENTS

    @property
    def has_rate_from_data(self) -> bool:
        return isinstance(self.event, StoredExampleGaussian)

    @property
    def is_filtered_lineage(self) -> bool:
        """Whether its composition with a starting model holds for adaptive choices."""
        always_gaussian = self.trust == "local" and not self.is_within_clients
        return self.inherited is None or always_gaussian or fixed_order(self.before) is not None

    @property
    def separation(self) -> int:
        """The fewest charges from one of a client's rounds to its next."""
        return self.event.separation if isinstance(self.event, BltGaussian) else 1

    def stage(self, name: str | None) -> Stage | None:
        return next((stage for stage in self.stages if stage.name == name), None)

    def pays_for(self, name: StageName, charges: int) -> bool:
        return (stage := self.stage(name)) is not None and charges >= stage.after

    def of_stage(self, stage: Stage) -> "Claim":
        """The stage's terms by themselves, with no credit for sampling."""
        limit = None if stage.held_out else self.max_participations
        alone = replace(self.unamplified(), phases=(), stages=(), filter=None, inherited=None)
        return replace(alone, event=stage.event, budget=None, blt=None, max_participations=limit)

    def admits(self, charge: int, event: Event) -> bool:
        """Whether that is what the claim says of this charge."""
        if self.filter and isinstance(event, PoissonGaussian):  # Only the rate is free.
            return (
                replace(event, rate=self.event.rate) == self.event
                and charge <= self.filter.most_charges
            )
        return event == self.event_at(charge)

    def event_at(self, charge: int) -> Event:
        """Under a filter, only the first charge's rate is known in advance."""
        return next((p.event for p in self.phases[::-1] if p.first_charge <= charge), self.event)

    def counts(self, charges: int) -> list[tuple[Event, int]]:
        firsts = [1, *(p.first_charge for p in self.phases if p.first_charge <= charges)]
        ends = [*firsts[1:], charges + 1]
        return [
            (self.event_at(first), end - first) for first, end in zip(firsts, ends, strict=True)
        ]

    def epsilon(self, charges: int) -> float:
        """The ε after so many releases, for someone who sees nothing but the releases."""
        return self._priced(self.cost(charges))

    def delta_at_budget(self, charges: int) -> float | None:
        """The δ that so many releases have reached at the budget's ε."""
        if self.budget is None or self.filter:
            return None
        return delta_of(self.before + self.cost(charges), self.budget, self.delta)

    def cost(self, charges: int) -> Cost:
        """The cheapest valid account of this run's own releases, without what it inherited."""
        known = self._known(charges, self.most_participations(charges))
        if not (charges and self.claims_amplification(charges)):
            return self._or_held_out(known, charges)
        # The second is the smaller under a tight participation limit, or a loose Rényi bound.
        accounts = (self._sampled(charges), known)
        least = min(accounts, key=lambda account: self._priced(account + self._aborts(charges)))
        return self._or_held_out(least, charges) + self._aborts(charges)

    def held_out_epsilon(self, charges: int) -> float:
        """The ε of a unit that takes part in the evaluation alone."""
        aborts = self._aborts(charges) if self.claims_amplification(charges) else ()
        return self._priced(self._stage_cost("evaluate", charges) + aborts)

    def claims_amplification(self, charges: int) -> bool:
        if not (self.amplified and self.abort_probability and charges):
            return self.amplified
        return self.abort_probability <= self.tolerable_abort_probability(charges)

    def adjacency(self, charges: int) -> Adjacency:
        """An abort that δ does not pay for can show that a client exists, not what it sent."""
        if self.min_cohort and not self.claims_amplification(charges):
            return "zero-out"
        parent = self.inherited.adjacency if self.inherited else None
        return "zero-out" if parent == "zero-out" else self.event.adjacency

    def epsilon_cohort_known(self, charges: int, participations: int) -> float:
        """The ε for someone who also knows who took part in which round."""
        own = self.cost_cohort_known(charges, participations)
        return epsilon_of(self.before_cohort_known + own, self.delta)

    def cost_cohort_known(self, charges: int, participations: int) -> Cost:
        return self._or_held_out(self._known(charges, participations), charges)

    def _known(self, charges: int, participations: int) -> Cost:
        return self._stage_cost("scale", charges) + self._own_rounds(charges, participations)

    def _or_held_out(self, cost: Cost, charges: int) -> Cost:
        return either(cost, held) if (held := self._stage_cost("evaluate", charges)) else cost

    def _stage_cost(self, name: StageName, charges: int) -> Cost:
        if not ((stage := self.stage(name)) and self.pays_for(name, charges)):
            return ()
        alone = self.of_stage(stage)
        return alone._own_rounds(stage.rounds, alone.most_participations(stage.rounds))

    def _own_rounds(self, charges: int, participations: int) -> Cost:
        event = self.event
        if isinstance(event, ExampleGaussian):
            step = PoissonGaussian(rate=event.batch_rate, multiplier=event.multiplier)
            return (Sampled(step, participations * event.steps),)
        if isinstance(event, SkellamSum):
            steps = LEAST_SKELLAM_STEPS  # Integers' L1 norm is at most their squared L2 norm.
            return (Skellam((event.multiplier * steps) ** 2, steps, steps**2, participations),)
        if isinstance(event, BltGaussian):
            squared = squared_sensitivity(
                charges, event.separation, participations, self.blt or REFERENCE
            )
            return (Gaussian(squared / event.multiplier**2),)
        # The worst client joined the rounds with the least noise.
        mu_squared, counts = 0.0, self.counts(max(charges, participations))
        for event, count in sorted(counts, key=lambda pair: pair[0].multiplier):
            mu_squared += min(count, participations) * (event.sensitivity / event.multiplier) ** 2
            participations = max(participations - count, 0)
        return (Gaussian(mu_squared),)

    def most_participations(self, charges: int) -> int:
        """The public bound on the rounds that any client joined."""
        if self.filter and charges:  # How long the run lasts follows the data too.
            return self.filter.most_charges
        charges = -(-charges // self.separation)
        return min(charges, self.max_participations or charges)

    def participations(self, charges: int, counted: int | None) -> int:
        """The operator's count of the most rounds that any client joined, where it may serve."""
        bound = self.most_participations(charges)
        return (
            bound
            if counted is None or self.filter or self.invites_everyone
            else min(counted, bound)
        )

    def tolerable_abort_probability(self, charges: int) -> float:
        """The chance in one round at which aborts use up their share of δ."""
        return tolerable_aborts(
            self.before + self._sampled(charges), self.delta
        ) / self._secret_rounds(charges)

    def unamplified(self) -> "Claim":
        """What is left of it once an abort has shown something of a cohort."""
        return replace(self, amplification=False, abort_probability=0.0)

    @property
    def before(self) -> Cost:
        """What this run's releases are composed with."""
        if (parent := self.inherited) is None:
            return ()
        return parent.cost + ((FixedOrder(parent.order),) if parent.order else ())

    @property
    def before_cohort_known(self) -> Cost:
        """After an amplified first run these are all Gaussian, and so need no fixed order."""
        if (parent := self.inherited) is None:
            return ()
        return parent.cost_cohort_known if parent.is_amplified else self.before

    def _priced(self, cost: Cost) -> float:
        return epsilon_of(self.before + cost, self.delta)

    def _sampled(self, charges: int) -> Cost:
        if self.filter:
            return (Filtered(self.filter.order, self.filter.divergence),)
        return tuple(
            Sampled(event, count)
            for event, count in (*self._scale_counts, *self.counts(charges))
            if isinstance(event, PoissonGaussian | FixedGaussian)
        )

    @property
    def _scale_counts(self) -> list[tuple[Event, int]]:
        return [(stage.event, stage.rounds) for stage in self.stages if not stage.held_out]

    def _secret_rounds(self, charges: int) -> int:
        return charges + sum(rounds for _, rounds in self._scale_counts)

    def _aborts(self, charges: int) -> Cost:
        chance = self._secret_rounds(charges) * self.abort_probability
        return (Aborts(chance),) if chance else ()


def trust_of(spec: Spec) -> Trust:
    """DP-SGD's noise is the client's own, whatever the spec says."""
    assert spec.privacy
    return "local" if spec.privacy.is_within_clients else spec.privacy.trust


def claimed_min_cohort(spec: Spec) -> int:
    if trust_of(spec) != "central":  # Where clients add the noise, who answered is no secret.
        return 0
    return max(
        spec.training.min_cohort, 2 if spec.secure_aggregation and not spec.uses_helper else 0
    )
