"""The rows of the table of refusals on secure aggregation."""

from hushfed.spec.facts import Rule, exceeds

SECURE_RULES = (
    Rule(
        code="distributed-needs-secure-aggregation",
        applies=lambda spec, _: (
            spec.privacy and spec.privacy.trust == "distributed" and not spec.secure_aggregation
        ),
        why="One client's share of the noise does not protect an update that is seen alone.",
        fix='Add [secure_aggregation], or set privacy.trust = "central" or "local".',
    ),
    Rule(
        code="group-cannot-hide",
        applies=lambda _, facts: not facts.group_hides,
        why="A secure sum needs two honest clients beside those that may side with the "
        "coordinator, and a round of the planned size has fewer.",
        fix="Raise training.cohort, or lower secure_aggregation.max_corrupt, training.min_cohort "
        "or aggregation.buckets.",
    ),
    Rule(
        code="secure-aborts-break-amplification",
        applies=lambda spec, facts: spec.secure_aggregation and not facts.abort_cost_fits,
        why="Secure sums would fail too often, for a small group or too many dropouts: an abort "
        "tells who was sampled, and that risk does not fit in δ.",
        fix="Raise training.cohort or secure_aggregation.max_dropout, or claim the unamplified ε, "
        "under which aborts are free, with privacy.amplification = false.",
    ),
    Rule(
        code="signers-are-the-population",
        applies=lambda spec, facts: (
            spec.secure_aggregation
            and spec.secure_aggregation.signed
            and exceeds(facts.clients, spec.population.size)
        ),
        why="The signed mode takes population.size as the number of identities, and the data has "
        "more clients.",
        fix="Set population.size = {facts.clients}.",
    ),
    Rule(
        code="signers-are-single-devices",
        applies=lambda spec, _: (
            spec.secure_aggregation
            and spec.secure_aggregation.signed
            and spec.privacy
            and spec.privacy.trust == "distributed"
            and spec.privacy.unit in ("account", "person")
        ),
        why="The signed mode claims ε against a coordinator who lies, and only the coordinator "
        "keeps a second device of one {spec.privacy.unit} out of a round.",
        fix='Set privacy.unit = "client", or remove secure_aggregation.signed.',
    ),
    Rule(
        code="narrow-words-need-a-bound",
        applies=lambda spec, _: (
            spec.secure_aggregation
            and spec.secure_aggregation.bits in (16, 32)
            and not spec.has_bounded_uploads
        ),
        why="Words of {spec.secure_aggregation.bits} bits have room only for uploads within a "
        "clip, and weights by examples, local noise and DP-SGD have no such bound.",
        fix='Set aggregation.clip and aggregation.weighting = "equal" or "capped", or remove '
        "secure_aggregation.bits.",
    ),
    Rule(
        code="words-too-narrow",
        applies=lambda _, facts: not facts.words_fit,
        why="The words of the secure sum are too narrow for so many clients, values and so much "
        "noise: rounding would drown the updates.",
        fix="Raise secure_aggregation.bits, or lower training.cohort.",
    ),
    Rule(
        code="secure-aggregation-is-local",
        applies=lambda spec, _: spec.secure_aggregation and spec.run.backend == "ray",
        why="Secure aggregation needs each client's upload, and Ray's workers return sums.",
        fix='Set run.backend = "local".',
    ),
    Rule(
        code="controller-never-aborts",
        applies=lambda spec, _: spec.secure_aggregation and spec.controller,
        why="The controller's Rényi filter has no allowance for a secure sum that fails.",
        fix="Use [schedule] in place of [controller], or remove [secure_aggregation].",
    ),
)
