"""The rows of the table of refusals on a deployment."""

from hushfed.spec.facts import Rule

DEPLOYMENT_RULES: tuple[Rule, ...] = ()
