"""The rows of the table of refusals on the population."""

from hushfed.spec.facts import Rule, size_of

POPULATION_RULES: tuple[Rule, ...] = (
    Rule(
        code="population-unknown",
        applies=lambda spec, facts: (
            not (spec.data.path or facts.given_data or size_of(spec, facts))
        ),
        why="The spec has no clients: it names no data and no population.",
        fix="Set data.path, or population.size to plan without data.",
    ),
)
