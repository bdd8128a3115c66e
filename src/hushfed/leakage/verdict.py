"""What the attacks on updates come to. No verdict says that a setting protects: only ε does."""

from collections.abc import Iterable, Iterator

from hushfed.leakage.campaign import Outcome
from hushfed.report import audit_wording as words
from hushfed.runs.audit_record import ABLATIONS, Result, Setting, Verdict
from hushfed.spec.aggregation_rules import has_personal_layers
from hushfed.spec.schema import Spec

CONTROL_SCORE = 0.9
RECOVERED_SHARE = LUCKY_SHARE = 0.05
FEW_VICTIMS = 10
CAVEAT = (
    "A low score shows only what these attacks cost: a better prior or more effort can raise it. "
    "Only ε is a guarantee."
)
INFERRED = {
    "labels": "the set of labels is right in {0.score:.0%} of trials (a guess: {0.prior_only:.0%})",
    "targets": "the mean target is close in {0.score:.0%} of trials (a guess: {0.prior_only:.0%})",
    "span": "used rows are told from unused ones with an AUC of {0.score:.2f} ± {0.spread:.2f}",
}


def control_passed(outcome: Outcome) -> bool:
    """Rows must come back, and close most of the gap that a guess leaves."""
    control = outcome.control
    return bool(control and control.score >= max(CONTROL_SCORE, (2.99 + control.prior_only) / 4))


def verdict(outcome: Outcome) -> Verdict:
    own = _at(outcome, outcome.own)
    if not outcome.applies:
        return "untested"
    if not control_passed(outcome):
        return "inconclusive"
    # A cohort's labels, mean target or average row is nobody's own.
    alone = outcome.own.cohort == 1
    beating = any(r.beats_prior and (alone or r.attack == "span") for r in own)
    if beating or any((r.recovered or 0) >= RECOVERED_SHARE for r in own):
        return "leaks"
    return "degraded" if _best(own) else "untested"


def findings(spec: Spec, outcome: Outcome) -> Iterator[str]:
    control, own, noise = outcome.control, outcome.own, outcome.own.noise
    if control is None:
        yield f"The audit cannot search for this model's rows: {outcome.obstacle}."
    else:
        passed = control_passed(outcome)
        yield (
            f"The control {'passed' if passed else 'failed'}: at batch {control.batch}, one step "
            f"and no noise, rows came back with a correlation of {control.score:.2f}, where a "
            f"guess has {control.prior_only:.2f}.{'' if passed else ' Try a higher --effort.'}"
        )
    yield _view(spec)
    if spec.works_on_cells or spec.scaling:
        yield (
            "The run asks for histograms. Whoever sees one client's answer without noise can read "
            "off the bins that its values lie in, with no search."
        )
    if told := _in_words(_at(outcome, own)):
        noised = "the spec's noise" if noise else "no noise"
        yield f"At the spec's own settings ({words.setting(own)}, {noised}), {told}."
    for ablation in ABLATIONS:
        curve = [r for r in outcome.results if ablation in r.levers and not r.noise]
        ends = dict.fromkeys(r.setting for r in curve if r.attack == "reconstruction")
        if len(ends) > 1:
            first, *_, last = (_best(_at(outcome, setting)) for setting in ends)
            assert first and last
            yield (
                f"Raising the {words.ABLATIONS[ablation]} from {getattr(first, ablation)} to "
                f"{getattr(last, ablation)} takes the correlation from {first.score:.2f} to "
                f"{last.score:.2f} without noise, where a guess has {last.prior_only:.2f}."
            )
    if noised_results := [r for r in outcome.results if r.noise]:
        beating = sum(r.beats_prior for r in noised_results)
        luck = " So few may by chance." if 0 < beating <= LUCKY_SHARE * len(noised_results) else ""
        total = len(noised_results)
        yield f"With the spec's noise, {beating} of {total} attacks beat a guess.{luck}"
    if outcome.applies:
        yield CAVEAT


def notes(spec: Spec, outcome: Outcome) -> Iterator[str]:
    if outcome.obstacle and outcome.control:
        yield f"Only single rows were reconstructed: {outcome.obstacle}."
    if left_out := dict.fromkeys(map(words.setting, outcome.too_large)):
        yield f"Too large to reconstruct with this data and --effort: {'; '.join(left_out)}."
    if outcome.full_cohort:
        yield (
            f"The spec sums {outcome.full_cohort:,} clients, and the attacker holds rows of too "
            f"many of them. A sum of {outcome.own.cohort:,} stands in, which is easier to attack."
        )
    if outcome.pooled:
        yield "Where a setting needs more rows than a client has, other clients' rows fill it up."
    if outcome.strangers:
        yield (
            "Where a client has few rows to spare, the unused rows of the span test are other "
            "clients'. Its score then also shows how clients differ."
        )
    if 0 < outcome.victims < FEW_VICTIMS:
        yield f"Only {outcome.victims} of the clients could be attacked, so trials share clients."
    if spec.training.update or ":" in spec.training.optimizer:
        yield (
            "The updates come from your own code, and the attacks take them for steps of SGD at "
            "training.lr. An attacker who imitates that code may recover more."
        )
    elif spec.training.optimizer != "sgd":
        yield "The attacks undo one client's one step of Adam, and take several for steps of SGD."
    if has_personal_layers(spec):
        yield "Personal layers are attacked as in a client's first round, when they are known."
    if spec.gossip:
        yield "Under gossip, read each of a client's neighbours for the coordinator."


def _view(spec: Spec) -> str:
    privacy, hidden = spec.privacy, spec.secure_aggregation is not None
    seen = "each round's sum" if hidden else "each client's own update"
    what_if = " Smaller cohorts show what it would learn without secure aggregation." * hidden
    if spec.uses_helper:
        seen, what_if = "one client's update, if it invents the rest of a batch", ""
    if spec.helper_adds_noise:
        return f"The coordinator sees {seen}. The helper's noise is on it."
    if privacy is None:
        return f"The coordinator sees {seen}, and the spec has no [privacy].{what_if}"
    if privacy.trust != "central" or privacy.is_within_clients:
        return f"The coordinator sees {seen}, with the noise that clients add.{what_if}"
    return (
        f"Under central trust the coordinator sees {seen} before it adds the noise, so the noise "
        "changes none of these scores, and ε protects nobody from it. For that, set privacy.trust "
        f'to "local", or to "distributed" with [secure_aggregation].{what_if}'
    )


def _in_words(results: list[Result]) -> str:
    parts = [INFERRED[r.attack].format(r) for r in results if r.attack in INFERRED]
    if best := _best(results):
        blend = f" and the batch's average {best.batch_average:.2f}" if best.rows > 1 else ""
        rebuilt = (
            f"reconstructions have a correlation of {words.score(best)}, where a guess has "
            f"{best.prior_only:.2f}{blend}, and {best.recovered:.0%} of rows are recovered"
        )
        parts.insert(0, rebuilt)
    return "; ".join(parts)


def _at(outcome: Outcome, setting: Setting) -> list[Result]:
    return [result for result in outcome.results if result.setting == setting]


def _best(results: Iterable[Result]) -> Result | None:
    rebuilt = (result for result in results if result.attack == "reconstruction")
    return max(rebuilt, key=lambda result: result.score, default=None)
