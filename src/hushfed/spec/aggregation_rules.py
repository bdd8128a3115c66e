"""The rows of the table of refusals on aggregation, compression, personalisation and gossip."""

from hushfed.spec.facts import Rule, is_sampled
from hushfed.spec.schema import Server, Spec


def has_personal_layers(spec: Spec) -> bool:
    return bool(spec.personalisation and spec.personalisation.layers)


def feeds_errors_back(spec: Spec) -> bool:
    return bool(spec.compression and spec.compression.top_k and spec.compression.error_feedback)


def clients_remember(spec: Spec) -> bool:
    """Whether a client's update depends on the rounds that it joined before."""
    own_code = spec.training.algorithm or spec.training.update
    return has_personal_layers(spec) or feeds_errors_back(spec) or bool(own_code)


def nobody_checks_the_clip(spec: Spec) -> bool:
    """Whether updates are hidden by masks or noise, or never pass a coordinator."""
    return bool(spec.secure_aggregation or spec.gossip) or _trust(spec) == "local"


def escapes_the_clip(spec: Spec) -> bool:
    """Whether some clients' updates are longer than a claim's noise can hide."""
    return bool(spec.hostile and _trust(spec) and nobody_checks_the_clip(spec))


def _trust(spec: Spec) -> str | None:
    """Who adds noise to a clipped update. DP-SGD's is in the update already."""
    return spec.privacy.trust if spec.privacy and not spec.privacy.is_within_clients else None


def _noises_a_sum(spec: Spec) -> bool:
    return _trust(spec) not in (None, "local")


def _needs_a_coordinator(spec: Spec) -> bool:
    server, steered = spec.server, spec.schedule or spec.aggregation.clip == "adaptive"
    averages = server == Server(beta2=server.beta2, tau=server.tau) and not spec.aggregation.robust
    invites = is_sampled(spec) or spec.training.min_cohort > 1
    gathers = spec.secure_aggregation or spec.evaluation or spec.early_stopping
    return bool(steered or invites or gathers or not averages)


AGGREGATION_RULES: tuple[Rule, ...] = (
    Rule(
        code="capped-needs-cap",
        applies=lambda spec, _: spec.aggregation.weighting == "capped" and not spec.aggregation.cap,
        why='aggregation.weighting = "capped" weighs a client by min(examples / cap, 1).',
        fix="Set aggregation.cap.",
    ),
    Rule(
        code="robust-has-no-bound",
        applies=lambda spec, _: spec.aggregation.robust and _noises_a_sum(spec),
        why="The noise hides one client's share of a sum, and one client can move a median or a "
        "trimmed mean by far more than that.",
        fix='Set aggregation.rule = "mean", where the clip limits a hostile client, or '
        'privacy.trust = "local".',
    ),
    Rule(
        code="robust-needs-rows",
        applies=lambda spec, _: (
            spec.aggregation.robust and spec.secure_aggregation and not spec.aggregation.buckets
        ),
        why="A robust rule compares single updates, and secure aggregation hides them.",
        fix='Set aggregation.buckets to compare the means of groups, or aggregation.rule = "mean".',
    ),
    Rule(
        code="buckets-are-for-hidden-updates",
        applies=lambda spec, _: (
            spec.aggregation.buckets and not (spec.aggregation.robust and spec.secure_aggregation)
        ),
        why="aggregation.buckets gives a robust rule something to compare under secure "
        "aggregation, and has no other use.",
        fix="Remove it, or set both aggregation.rule and [secure_aggregation].",
    ),
    Rule(
        code="compression-needs-method",
        applies=lambda spec, _: (
            spec.compression and not (spec.compression.bits or spec.compression.top_k)
        ),
        why="[compression] does not say how to compress.",
        fix="Set compression.bits, compression.top_k or both.",
    ),
    Rule(
        code="masks-undo-compression",
        applies=lambda spec, _: spec.compression and spec.secure_aggregation,
        why="Secure aggregation masks every value at full width, so compression would save "
        "nothing.",
        fix="Remove [compression] or [secure_aggregation].",
    ),
    Rule(
        code="local-noise-undoes-compression",
        applies=lambda spec, _: spec.compression and _trust(spec) == "local",
        why="The client adds its noise after compressing, which makes the update dense again.",
        fix='Remove [compression], or set privacy.trust = "central".',
    ),
    Rule(
        code="memory-couples-fixed-cohorts",
        applies=lambda spec, _: (
            clients_remember(spec)
            and spec.privacy
            and (_trust(spec), spec.privacy.noise) == ("central", "independent")
            and spec.privacy.amplification
            and spec.training.sampling == "fixed"
        ),
        why="Error feedback, personal layers and your own update or algorithm can remember a "
        "client's earlier rounds. In a cohort of fixed size these depend on the other clients', "
        "which the amplified ε does not allow for.",
        fix='Set training.sampling = "poisson", or privacy.amplification = false.',
    ),
    Rule(
        code="remedy-is-for-one-device",
        applies=lambda spec, _: (
            (spec.compression or has_personal_layers(spec))
            and spec.privacy
            and spec.privacy.unit in ("account", "person")
        ),
        why="Compression and personal layers belong to one device, and one {spec.privacy.unit}'s "
        "devices are combined into one update.",
        fix='Remove [compression] and personalisation.layers, or set privacy.unit = "client".',
    ),
    Rule(
        code="personal-layers-mix-examples",
        applies=lambda spec, _: (
            has_personal_layers(spec) and spec.privacy and spec.privacy.is_within_clients
        ),
        why="A personal layer learns from all of a client's examples without noise, and would "
        "carry each of them into the gradients of the others.",
        fix="Remove personalisation.layers. Fine-tuning after the run costs no privacy.",
    ),
    Rule(
        code="shared-model-is-not-whole",
        applies=lambda spec, _: (
            has_personal_layers(spec) and (spec.evaluation or spec.early_stopping)
        ),
        why="[evaluation] and [early_stopping] judge the shared model, in which the personal "
        "layers are untrained.",
        fix="Remove them, or remove personalisation.layers and only fine-tune.",
    ),
    Rule(
        code="personalisation-needs-own-rows",
        applies=lambda spec, facts: (
            spec.personalisation
            and facts.clients
            and not facts.serving
            and not (spec.data.holdout and spec.data.holdout_by != "clients")
        ),
        why="A personal model is judged on its own client's held-out rows, and there are none.",
        fix='Set data.holdout, with data.holdout_by = "rows" or "time".',
    ),
    Rule(
        code="masks-hold-only-numbers",
        applies=lambda spec, _: (
            spec.hostile and spec.hostile.attack == "non_finite" and spec.secure_aggregation
        ),
        why="A masked update is made of whole numbers, so nobody can send one that is not finite.",
        fix='Set hostile.attack = "huge".',
    ),
    Rule(
        code="hostile-clients-need-a-seed",
        applies=lambda spec, _: spec.hostile and _trust(spec) and spec.seed is None,
        why="Hostile clients do not clip themselves, and one more client changes who they are. "
        "ε allows for neither.",
        fix="Set seed, which makes the run a rehearsal, or remove [hostile].",
    ),
    Rule(
        code="gossip-has-no-coordinator",
        applies=lambda spec, _: spec.gossip and _needs_a_coordinator(spec),
        why="Under [gossip] there is nobody to draw a cohort, to gather or unmask updates, or to "
        "steer the training.",
        fix="Remove [server], [schedule], [secure_aggregation], [evaluation], [early_stopping], "
        "training.cohort, training.min_cohort, aggregation.rule and an adaptive clip.",
    ),
    Rule(
        code="gossip-needs-local-noise",
        applies=lambda spec, _: spec.gossip and _noises_a_sum(spec),
        why="Under [gossip] the neighbours see each client's model, so only its own noise can "
        "protect it.",
        fix='Set privacy.trust = "local".',
    ),
    Rule(
        code="gossip-sends-whole-models",
        applies=lambda spec, _: spec.gossip and (spec.compression or spec.personalisation),
        why="Under [gossip] each client keeps a model of its own and sends all of it.",
        fix="Remove [compression] and [personalisation], or [gossip].",
    ),
    Rule(
        code="section-needs-fedavg",
        applies=lambda spec, _: (
            not spec.trains_by_fedavg
            and any((spec.compression, spec.personalisation, spec.gossip, spec.evaluation))
        ),
        why="[compression], [personalisation], [gossip] and [evaluation] are parts of FedAvg, and "
        "this run has another algorithm.",
        fix="Remove those sections.",
    ),
    Rule(
        code="hook-needs-a-network",
        applies=lambda spec, _: (
            spec.works_on_cells
            and (spec.training.update or ":" in spec.training.optimizer + spec.server.optimizer)
        ),
        why="An optimiser or a client update of your own trains a network, and this run makes "
        "trees or statistics.",
        fix='Set model.kind = "mlp" or "linear", or remove the hook.',
    ),
    Rule(
        code="only-in-simulation",
        applies=lambda spec, facts: facts.serving and (spec.hostile or spec.gossip),
        why="[hostile] and [gossip] describe simulated clients.",
        fix="Remove them, or use `hushfed simulate`.",
    ),
    Rule(
        code="ray-keeps-only-sums",
        applies=lambda spec, _: (
            spec.run.backend == "ray"
            and (spec.aggregation.robust or spec.gossip or clients_remember(spec))
        ),
        why="Ray's workers return sums and keep nothing between rounds. Robust rules need single "
        "updates; gossip, error feedback, personal layers and your own update or algorithm need "
        "each client's past.",
        fix='Set run.backend = "local".',
    ),
)
