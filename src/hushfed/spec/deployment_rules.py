"""The rows of the table of refusals that apply only to `serve`."""

from hushfed.spec.facts import Rule
from hushfed.spec.privacy_rules import delta_exposes_a_unit, is_amplified

DEPLOYMENT_RULES = (
    Rule(
        code="serve-needs-purpose",
        applies=lambda spec, facts: facts.serving and not (spec.purpose or "").strip(),
        why="Real clients are shown what the model is for, and the spec does not say.",
        fix="Set purpose, above the first section.",
    ),
    Rule(
        code="serve-needs-authorization",
        applies=lambda spec, facts: facts.serving and not (spec.authorization or "").strip(),
        why="Real clients are shown why their data may be used, and the spec does not say.",
        fix="Set authorization, above the first section.",
    ),
    Rule(
        code="serve-needs-public-size",
        applies=lambda spec, facts: facts.serving and spec.population.size is None,
        why="A real coordinator has no data to count the population in.",
        fix="State it as population.size.",
    ),
    Rule(
        code="serve-needs-public-encoding",
        applies=lambda spec, facts: (
            facts.serving and spec.data.encoding and spec.data.encoding.is_derived
        ),
        why="[data.encoding] is sent to every client, and a range or a category that came from "
        "the data can be one person's.",
        fix='Review it, then set data.encoding.source = "public".',
    ),
    Rule(
        code="serve-needs-small-delta",
        applies=lambda spec, facts: (
            facts.serving and delta_exposes_a_unit(spec) and not facts.resumes_format_1
        ),
        why="δ = {spec.privacy.delta:g} is at least 1 / the number of units, which would allow "
        "one of them to be exposed in full.",
        fix="Lower privacy.delta.",
    ),
    Rule(
        code="serve-needs-stated-dropout",
        applies=lambda spec, facts: (
            facts.serving
            and is_amplified(spec)
            and (spec.training.min_cohort or spec.secure_aggregation)
            and spec.population.dropout is None
            and not facts.resumes_format_1
        ),
        why="Rounds of this run can abort, and the amplified ε allows for that only at a stated "
        "rate of dropout.",
        fix="Set population.dropout to the highest share of invited clients that may fail to "
        "answer, or set privacy.amplification = false.",
    ),
    Rule(
        code="rehearsal-needs-seed",
        applies=lambda spec, facts: facts.serving and facts.rehearsal and spec.seed is None,
        why="A rehearsal repeats a seeded simulation, and the spec has no seed.",
        fix="Set seed, or leave --rehearsal out.",
    ),
    Rule(
        code="serve-needs-masks",
        applies=lambda spec, facts: (
            facts.serving and spec.secure_aggregation and not spec.secure_aggregation.masks
        ),
        why="Only a simulation can skip the masks: without them, real updates are not hidden.",
        fix="Remove secure_aggregation.masks. The result is the same.",
    ),
)
