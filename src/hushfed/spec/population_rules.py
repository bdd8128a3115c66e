"""The rows of the table of refusals on the population."""

from hushfed.spec.facts import Rule, size_of
from hushfed.spec.privacy_rules import is_amplified
from hushfed.spec.schema import Population
from hushfed.spec.sections.population import DAILY, DROPOUTS, EVERYONE, RATES


def _turns_away(population: Population) -> bool:
    """Whether the model may keep an update from arriving. A trace may hold anything."""
    return bool(
        population.trace
        or any(v != 1 for v in population.stated("availability", *(population.require or ())))
        or (population.min_battery and population.stated("battery"))
        or any(population.stated(*DROPOUTS))
        or (population.deadline and population.stated(*RATES))
    )


def _clock_couples(population: Population) -> bool:
    """Whether one client's slowness can move later rounds to a time when others answer."""
    varies = any(isinstance(value, tuple) for value in population.stated(*DAILY))
    punctual = population.deadline and population.deadline <= population.least_interval
    takes_time = population.deadline or population.stated(*RATES)
    return bool(population.trace or (varies and takes_time)) and not punctual


def _shares_misfit(population: Population) -> bool:
    devices = population.devices or {}
    shares = [device.share for name, device in devices.items() if name != EVERYONE]
    if EVERYONE in devices and devices[EVERYONE].share is not None:
        return True
    stated = [share for share in shares if share is not None]
    return bool(stated) and (None in shares or abs(sum(stated) - 1) > 1e-6)


POPULATION_RULES: tuple[Rule, ...] = (
    Rule(
        code="population-unknown",
        applies=lambda spec, facts: (
            not (spec.data.path or facts.given_data or size_of(spec, facts))
        ),
        why="The spec has no clients: it names no data and no population.",
        fix="Set data.path, or population.size to plan without data.",
    ),
    Rule(
        code="shares-must-add-up",
        applies=lambda spec, _: _shares_misfit(spec.population),
        why="The shares under [population.devices] do not put each client in exactly one segment.",
        fix="Give a share to each table but `all`, so that they add up to 1.",
    ),
    Rule(
        code="dealt-devices-need-a-seed",
        applies=lambda spec, facts: (
            not facts.serving
            and spec.privacy
            and not spec.privacy.is_within_clients
            and spec.seed is None
            and not spec.checks_in  # There ε is for a fixed roster.
            and any(spec.population.stated("share", "spread"))
            and _turns_away(spec.population)
        ),
        why="A share or a spread assigns devices by each client's position in the list. Adding "
        "one client would change which others answer, and ε does not allow for that.",
        fix="Set seed, which makes the run a rehearsal, or describe devices by data.segment or "
        "population.trace.",
    ),
    Rule(
        code="check-in-devices-follow-rows",
        applies=lambda spec, facts: (
            not facts.serving
            and spec.checks_in
            and spec.privacy
            and spec.seed is None
            and any(
                name != EVERYONE and device.share is None
                for name, device in (spec.population.devices or {}).items()
            )
        ),
        why="A unit's segment is read from its rows. With devices by segment, its rows would "
        "decide whether it takes another unit's place, which ε does not allow for.",
        fix="Set seed, which makes the run a rehearsal, or describe devices by share or "
        "population.trace.",
    ),
    Rule(
        code="absences-break-amplification",
        applies=lambda spec, facts: (
            not facts.serving
            and is_amplified(spec)
            and (spec.training.min_cohort or spec.secure_aggregation)
            and _turns_away(spec.population)
        ),
        why="An aborted round reveals that few clients were sampled. δ covers that risk at "
        "population.dropout, and devices that are absent, ineligible or late make it "
        "likelier.",
        fix="Set privacy.amplification = false, so that aborts cost no privacy; or remove "
        "training.min_cohort and [secure_aggregation].",
    ),
    Rule(
        code="clock-couples-clients",
        applies=lambda spec, facts: (
            not facts.serving
            and spec.privacy
            and spec.privacy.trust != "local"
            and not spec.privacy.is_within_clients
            and not spec.checks_in  # Training takes no time on that clock.
            and _clock_couples(spec.population)
        ),
        why="One slow client would delay the later rounds to a time of day when other clients "
        "answer, and so move the model by more than the clip.",
        fix="Set population.deadline, and a population.interval that is at least as long.",
    ),
    Rule(
        code="local-trust-hides-no-lateness",
        applies=lambda spec, facts: (
            not facts.serving
            and spec.privacy
            and (
                (
                    (spec.privacy.trust, spec.privacy.unit or "client") == ("local", "client")
                    and not spec.checks_in  # There it sends zeros, with its noise.
                )
                or spec.privacy.unit == "person-at-site"
            )
            and (spec.population.trace or spec.population.stated("examples_per_second"))
            and (
                spec.population.deadline or (_clock_couples(spec.population) and not spec.checks_in)
            )
        ),
        why="A client with many rows would be late, which shows the coordinator its size without "
        "any noise.",
        fix='Remove population.trace and examples_per_second, or set privacy.trust = "central" '
        "with the client as unit.",
    ),
)
