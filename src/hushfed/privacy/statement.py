"""A claim as figures and as sentences. Nothing here may say more than the claim does."""

from collections.abc import Iterator
from decimal import ROUND_CEILING, Context, Decimal
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.claim import Claim, Hiding
from hushfed.privacy.events import Adjacency, BltGaussian
from hushfed.spec.sections.privacy import WITHIN_CLIENTS
from hushfed.spec.stages import StageName

CLIENTS_KNOW_COHORTS = "Under secure aggregation, a round's own clients know its cohort."


class StatedStage(Struct, frozen=True, kw_only=True):
    name: StageName
    rounds: int
    noise_multiplier: float
    held_out: bool

    @property
    def sentence(self) -> str:
        rounds = f"{self.rounds} round{'s' * (self.rounds != 1)}"
        if self.held_out:
            return (
                f"ε includes the private evaluation ({rounds}), whose units are held out and "
                "take part in nothing else."
            )
        return f"ε includes the {rounds} of statistics that located and scaled the columns."


class Statement(Struct, frozen=True, kw_only=True):
    """The `privacy` object of a plan or a summary."""

    epsilon: float
    epsilon_cohort_known: float
    delta: float
    noise_multiplier: float
    unit: str
    adjacency: Adjacency
    trust: str
    rehearsal: bool
    sampling: str
    sampling_rate: float
    amplified: bool
    charges: int
    participations: Annotated[int, Meta(ge=0)]  # The k behind `epsilon_cohort_known`.
    noise: Literal["independent", "blt"] = "independent"
    # Noise and rate are the first round's; these may change them.
    changes: Literal["never", "schedule", "controller"] = "never"
    epsilon_inherited: float | None = None  # Of the model that the run started from.
    inherits_amplification: bool = False  # That ε rests on cohorts that stay secret.
    secure_aggregation: Hiding | None = None
    stages: tuple[StatedStage, ...] = ()  # Before and after the run's own rounds.

    def sentences(self) -> list[str]:
        """The first states the guarantee whole: unit, adjacency, trust and observer."""
        lines = [*self._guarantee(), *self._edges(), *(stage.sentence for stage in self.stages)]
        if self.sampling == "check-in":
            rounds = f"{self.participations:,} round{'s' * (self.participations != 1)}"
            lines.append(
                "In check-in rounds, who takes part and when is treated as public, so there "
                f"is no amplification by sampling. ε is for taking part in up to {rounds}, and "
                "assumes that the data has no say in who gets a place."
            )
            if self.unit in WITHIN_CLIENTS:
                lines.append(
                    "ε does not cover a row that makes its whole client fail, such as one that "
                    "cannot be read. That client then sends noise alone, which can be noticed."
                )
        if self.epsilon_inherited is not None:
            parent = rounded_up(self.epsilon_inherited)
            lines.append(
                f"ε includes the starting model, whose own ε was {parent}. It holds only "
                "against those whom that ε held against."
            )
        if self.rehearsal:
            lines.append(
                "This is a rehearsal: the spec's seed fixes the noise, so the model is not "
                "private from anyone who has the spec."
            )
        return lines

    def _guarantee(self) -> Iterator[str]:
        change = adjacency_in_words(self.adjacency, self.unit)
        bound = f"ε = {rounded_up(self.epsilon)} at δ = {self.delta:g} for {change}"
        if self.trust != "central":
            bound += self._against_the_coordinator()
            unless = ", who never learns the starting model's cohorts"
            yield f"{bound}{unless if self.inherits_amplification else ''}."
            return
        bound += ", with a trusted central coordinator, against anyone who sees the released models"
        if not (self.amplified or self.inherits_amplification):
            yield f"{bound}."
            yield (
                f"Against someone who knows the cohorts, the same ε protects each "
                f"{self.unit}'s data, but does not hide that it took part."
            )
            return
        yield f"{bound} and never learns who was sampled, or how many."
        rounds = "rounds" if self.epsilon_inherited is None else "of this run's rounds"
        yield (
            f"Against someone who does know the cohorts, ε = "
            f"{rounded_up(self.epsilon_cohort_known)}, for any {self.unit} in up to "
            f"{self.participations:,} {rounds}. This protects its data, but does not hide that it "
            "took part."
        )
        if self.amplified and self.secure_aggregation:
            yield CLIENTS_KNOW_COHORTS

    def _against_the_coordinator(self) -> str:
        hiding = self.secure_aggregation
        if self.trust == "local" or hiding is None:
            return ", with noise added locally, against anyone, the coordinator included"
        added = "that the clients share"
        if hiding.helper_noise:
            added = "that the helper and the coordinator each add in full"
        shared = f", with noise {added}, against anyone who sees only the sums"
        if not hiding.masks:
            return f"{shared} (the masks are skipped, so not against the coordinator)"
        invents = ", even if it invents every other client" if hiding.helper_noise else ""
        return f"{shared}, the coordinator included as long as {hiding.assumption}{invents}"

    def _edges(self) -> Iterator[str]:
        if self.trust == "central":
            hidden = self.secure_aggregation and self.secure_aggregation.masks
            seen = "the exact sum of each round" if hidden else "each update"
            if hidden and self.secure_aggregation and self.secure_aggregation.protocol == "helper":
                seen += ", and one client's update if it invents the rest of a batch"
            yield f"There is no guarantee against the coordinator, which sees {seen}."
        elif self.unit == "example":
            yield (
                "It covers one row, not a client or a person with many. Each client's number of "
                "rows counts as public. Replacing a row with another is two such changes, and "
                "costs up to twice this ε, at (1 + e^ε) times this δ."
            )
        elif self.unit == "person-at-site":
            yield (
                "It covers one person's rows at one site, however many they are. Someone at "
                "several sites gets less: each site adds to their ε. Each site's number of "
                "persons counts as public. Replacing a person's rows with others is two such "
                "changes, and costs up to twice this ε, at (1 + e^ε) times this δ."
            )
        else:
            yield f"This protects each {self.unit}'s data, but does not hide that it took part."


def state(claim: Claim, charges: int, rehearsal: bool, participations: int | None) -> Statement:
    """`participations` is the most rounds that any client joined, where that is known."""
    joined = claim.participations(charges, participations)
    return Statement(
        epsilon=claim.epsilon(charges),
        epsilon_cohort_known=claim.epsilon_cohort_known(charges, joined),
        epsilon_inherited=epsilon_of(claim.inherited.cost, claim.delta)
        if claim.inherited
        else None,
        adjacency=claim.adjacency(charges),
        amplified=claim.claims_amplification(charges),
        rehearsal=rehearsal,
        charges=charges,
        participations=joined,
        **stated_terms(claim, charges),
    )


def stated_terms(claim: Claim, charges: int) -> dict[str, Any]:
    """The fields of a statement that need no accountant."""
    event, parent = claim.event, claim.inherited
    return {
        "delta": claim.delta,
        "noise_multiplier": event.multiplier,
        "unit": claim.unit,
        "trust": claim.trust,
        "sampling": event.sampling,
        "sampling_rate": event.rate,
        "noise": "blt" if isinstance(event, BltGaussian) else "independent",
        "changes": "controller" if claim.filter else "schedule" if claim.phases else "never",
        "secure_aggregation": claim.hiding,
        "stages": tuple(
            StatedStage(
                name=s.name,
                rounds=s.rounds,
                noise_multiplier=s.event.multiplier,
                held_out=s.held_out,
            )
            for s in claim.stages
            if claim.pays_for(s.name, charges)
        ),
        "inherits_amplification": bool(parent and parent.is_amplified),
    }


def adjacency_in_words(adjacency: Adjacency, unit: str) -> str:
    if unit == "example":  # Whatever format 1 stored.
        return "setting one example's gradients to zero"
    if unit == "person-at-site":
        return "zeroing out everything that one person contributes at one site"
    return {
        "add-remove": f"adding or removing one {unit}",
        "replace-one": f"replacing one {unit}'s data with any other",
        "zero-out": f"zeroing out everything that one {unit} sends",
    }[adjacency]


def rounded_up(epsilon: float, digits: int = 3) -> str:
    """Never below the figure itself."""
    return f"{Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(epsilon))):f}"
