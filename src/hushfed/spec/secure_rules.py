"""The rows of the table of refusals that concern secure aggregation."""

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
        code="helper-needs-check-in",
        applies=lambda spec, _: spec.uses_helper and not spec.checks_in,
        why="A helper needs at least training.cohort uploads, and only a check-in round stays "
        "open until that many have arrived.",
        fix='Set training.sampling = "check-in", or remove secure_aggregation.protocol.',
    ),
    Rule(
        code="helper-takes-one-sum",
        applies=lambda spec, _: (
            spec.uses_helper
            and spec.secure_aggregation
            and (
                spec.secure_aggregation.signed
                or spec.aggregation.buckets
                or spec.secure_aggregation.bits
                not in (None, 32 if spec.has_bounded_uploads else 64)
            )
        ),
        why="A helper answers each round with one sum, in words of the default width, and its "
        "clients exchange no keys.",
        fix="Remove secure_aggregation.signed, secure_aggregation.bits, aggregation.rule and "
        "aggregation.buckets.",
    ),
    Rule(
        code="helper-noise-is-for-one-device",
        applies=lambda spec, _: (
            spec.helper_adds_noise and spec.privacy and spec.privacy.unit in ("account", "person")
        ),
        why="The helper's noise gives ε against a coordinator who lies, and only the coordinator "
        "keeps a second device of one {spec.privacy.unit} out of a round.",
        fix='Set privacy.unit = "client", or privacy.trust = "central".',
    ),
    Rule(
        code="batch-out-of-range",
        applies=lambda _, facts: not facts.batches_fit,
        why="A helper sums 2 to 1,000,000 uploads a round, also in the private evaluation.",
        fix="Change training.cohort, raise data.holdout, or set privacy.evaluate = false.",
    ),
    Rule(
        code="group-cannot-hide",
        applies=lambda _, facts: not facts.group_hides,
        why="A secure sum needs two honest clients in addition to those that may collude with "
        "the coordinator, and a round of the planned size has fewer.",
        fix="Raise training.cohort, or lower secure_aggregation.max_corrupt, training.min_cohort "
        "or aggregation.buckets.",
    ),
    Rule(
        code="secure-aborts-break-amplification",
        applies=lambda spec, facts: spec.secure_aggregation and not facts.abort_cost_fits,
        why="Secure sums would fail too often, for a small group or too many dropouts: an "
        "aborted round reveals that few clients were sampled, and δ is too small to cover "
        "that risk.",
        fix="Raise training.cohort or secure_aggregation.max_dropout, or set "
        "privacy.amplification = false, so that aborts cost no privacy.",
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
        "noise: the rounding error would be larger than the updates.",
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
