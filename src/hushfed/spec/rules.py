"""The one table of refused combinations. Lower layers hold no policy."""

from collections.abc import Iterable

from hushfed.errors import SpecError
from hushfed.spec.aggregation_rules import AGGREGATION_RULES
from hushfed.spec.data_rules import DATA_RULES, DATA_SOURCE_RULES
from hushfed.spec.deployment_rules import DEPLOYMENT_RULES
from hushfed.spec.facts import Facts, Rule, size_of
from hushfed.spec.limits import LIMIT_RULES, require_trainable_size
from hushfed.spec.population_rules import POPULATION_RULES
from hushfed.spec.privacy_rules import PRIVACY_RULES, SCORING_RULES
from hushfed.spec.schema import Spec
from hushfed.spec.secure_rules import SECURE_RULES
from hushfed.spec.stages import STAGE_RULES
from hushfed.spec.training_rules import MODEL_SOURCE_RULES, TRAINING_RULES

# While one of these applies, the data and the model cannot be loaded.
SOURCE_RULES = DATA_SOURCE_RULES + MODEL_SOURCE_RULES + LIMIT_RULES

RULES = (
    *SOURCE_RULES,
    *DATA_RULES,
    *POPULATION_RULES,
    *TRAINING_RULES,
    *AGGREGATION_RULES,
    *PRIVACY_RULES,
    *SCORING_RULES,
    *SECURE_RULES,
    *STAGE_RULES,
    *DEPLOYMENT_RULES,
)


def broken(spec: Spec, facts: Facts, rules: Iterable[Rule] = RULES) -> list[Rule]:
    return [rule for rule in rules if rule.applies(spec, facts)]


def refuse(spec: Spec, facts: Facts, rules: Iterable[Rule] = RULES) -> None:
    """Raise one error that lists every rule that applies, if any does."""
    if found := broken(spec, facts, rules):
        lines = (f"{rule.why} {rule.fix} [{rule.code}]" for rule in found)
        known = {"spec": spec, "facts": facts, "size": size_of(spec, facts)}
        raise SpecError("\n".join(line.format_map(known) for line in lines))


def decidable(spec: Spec) -> tuple[Rule, ...]:
    """The rules that can be judged before the plan has chosen a table's automatic settings."""
    unsettled = spec.reads_cells and spec.automatic
    return SOURCE_RULES + DATA_RULES + DEPLOYMENT_RULES if unsettled else RULES


def refuse_before_loading(spec: Spec, facts: Facts, rules: Iterable[Rule] = SOURCE_RULES) -> None:
    """If one of `rules` applies, list with it every other problem that is already certain."""
    if broken(spec, facts, rules):
        refuse(spec, facts, decidable(spec))


def refuse_oversized(spec: Spec) -> None:
    """For a run that is about to begin."""
    refuse(spec, Facts(), LIMIT_RULES)
    require_trainable_size(spec.model)
