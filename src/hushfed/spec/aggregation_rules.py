"""The rows of the table of refusals on aggregation and the remedies."""

from hushfed.spec.facts import Rule

AGGREGATION_RULES: tuple[Rule, ...] = (
    Rule(
        code="capped-needs-cap",
        applies=lambda spec, _: spec.aggregation.weighting == "capped" and not spec.aggregation.cap,
        why='aggregation.weighting = "capped" weighs a client by min(examples / cap, 1).',
        fix="Set aggregation.cap.",
    ),
)
