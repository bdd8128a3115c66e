"""The rows of the table of refusals on secure aggregation."""

from hushfed.spec.facts import Rule

SECURE_RULES: tuple[Rule, ...] = ()
