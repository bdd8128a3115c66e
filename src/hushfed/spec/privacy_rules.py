"""The rows of the table of refusals that guard a claim: its noise, and the scores it releases."""

from hushfed.spec.facts import Rule, exceeds, is_sampled, size_of
from hushfed.spec.schema import Spec


def _is_plain_central(spec: Spec) -> bool:
    privacy = spec.privacy
    central = privacy is not None and privacy.trust == "central" and not privacy.is_within_clients
    return central and not _is_blt(spec)


def _is_blt(spec: Spec) -> bool:
    return spec.privacy is not None and spec.privacy.noise == "blt"


def _is_spectral(buffer: str) -> bool:
    """One of the singular vectors of spectral_norm, as either of torch's versions names them."""
    return buffer.endswith(("._u", "._v", "weight_u", "weight_v"))


def delta_exposes_a_unit(spec: Spec, units: int | None = None) -> bool:
    """Publishing one unit in 1 / δ, at random, meets any (ε, δ). `units` may be a count of them."""
    if spec.privacy is None:
        return False
    each = spec.training.min_examples if spec.privacy.is_within_clients else 1
    return spec.privacy.delta * max((spec.population.size or 0) * each, units or 0) >= 1


def is_amplified(spec: Spec) -> bool:
    asked = spec.privacy is not None and spec.privacy.amplification
    return asked and _is_plain_central(spec) and is_sampled(spec) and not spec.checks_in


PRIVACY_RULES = (
    Rule(
        code="privacy-needs-clip",
        applies=lambda spec, _: spec.privacy and spec.aggregation.clip is None,
        why="The noise is sized to hide one clipped update, and this spec has no clip.",
        fix="Set aggregation.clip, for example to 1.0.",
    ),
    Rule(
        code="privacy-needs-target",
        applies=lambda spec, _: (
            spec.privacy and not (spec.privacy.epsilon or spec.privacy.noise_multiplier)
        ),
        why="[privacy] states neither a budget nor a noise level.",
        fix="Set privacy.epsilon, privacy.noise_multiplier or both.",
    ),
    Rule(
        code="privacy-needs-bounded-weights",
        applies=lambda spec, _: (
            spec.privacy
            and not spec.privacy.is_within_clients
            and spec.aggregation.weighting == "examples"
        ),
        why="Weighting by examples lets one large client move the sum by more than the clip, and "
        "the noise is sized for the clip.",
        fix='Set aggregation.weighting = "equal", or "capped" with aggregation.cap.',
    ),
    Rule(
        code="privacy-needs-fixed-buffers",
        applies=lambda spec, facts: (
            spec.privacy and not all(map(_is_spectral, facts.learning_buffers))
        ),
        why="The buffer {facts.learning_buffers[0]!r} learns from client data, as BatchNorm's "
        "statistics do, and would leave the client without noise.",
        fix="Use GroupNorm or LayerNorm, or freeze the layer with .requires_grad_(False).eval().",
    ),
    Rule(
        code="privacy-needs-fixed-spectral-norm",
        applies=lambda spec, facts: (
            spec.privacy
            and facts.learning_buffers
            and all(map(_is_spectral, facts.learning_buffers))
        ),
        why="spectral_norm updates the buffer {facts.learning_buffers[0]!r} from the weights "
        "that a client trains, and it would leave the client without noise.",
        fix="Use torch.nn.utils.parametrizations.weight_norm or orthogonal in its place.",
    ),
    Rule(
        code="participation-limit-couples-clients",
        applies=lambda spec, _: (
            is_amplified(spec)
            and spec.training.max_participations
            and (
                spec.training.sampling == "fixed"
                or spec.training.min_cohort
                or spec.secure_aggregation
            )
        ),
        why="With a fixed or a minimum cohort, or secure aggregation, training.max_participations "
        "makes one client's "
        "rounds depend on the others', which the amplified ε does not allow for.",
        fix="Set privacy.amplification = false, or remove training.max_participations.",
    ),
    Rule(
        code="min-cohort-breaks-amplification",
        applies=lambda spec, facts: not (facts.abort_cost_fits or spec.secure_aggregation),
        why="Rounds would fall below training.min_cohort = {spec.training.min_cohort} too often: "
        "an aborted round reveals that few clients were sampled, and δ is too small to "
        "cover that risk.",
        fix="Lower training.min_cohort (0 never aborts), or set privacy.amplification = false, "
        "so that aborts cost no privacy.",
    ),
    Rule(
        code="epsilon-out-of-reach",
        applies=lambda _, facts: not facts.noise_exists,
        why="No noise multiplier up to 1e6 can be shown to meet ε = {spec.privacy.epsilon}.",
        fix="Raise privacy.epsilon or privacy.delta, or lower training.rounds.",
    ),
    Rule(
        code="budget-buys-no-round",
        applies=lambda spec, facts: (
            spec.privacy and exceeds(facts.first_round_epsilon, spec.privacy.epsilon)
        ),
        why="The first round alone costs ε = {facts.first_round_epsilon:.4g}, "
        "over the budget of {spec.privacy.epsilon}.",
        fix="Raise privacy.noise_multiplier, or remove it to have it calibrated.",
    ),
    Rule(
        code="noise-schedule-needs-privacy",
        applies=lambda spec, _: spec.schedule and spec.schedule.noise and not spec.privacy,
        why="schedule.noise scales the noise of [privacy], and there is none.",
        fix="Remove schedule.noise, or add [privacy].",
    ),
    Rule(
        code="steering-needs-central-noise",
        applies=lambda spec, _: (
            spec.privacy
            and (spec.schedule or spec.controller or spec.aggregation.clip == "adaptive")
            and not _is_plain_central(spec)
        ),
        why="An adaptive clip, [schedule] and [controller] are accounted only for independent "
        "noise that the coordinator adds.",
        fix="Give a fixed aggregation.clip and cohort, or remove privacy.trust, privacy.noise "
        'and a privacy.unit of "example" or "person-at-site".',
    ),
    Rule(
        code="controller-needs-filter",
        applies=lambda spec, _: (
            spec.controller
            and not (
                spec.privacy
                and spec.privacy.epsilon
                and spec.privacy.amplification
                and spec.training.sampling == "poisson"
            )
        ),
        why="[controller] spends a fixed budget through a Rényi filter, on Poisson cohorts.",
        fix="Set privacy.epsilon and training.cohort, and leave training.sampling and "
        "privacy.amplification out.",
    ),
    Rule(
        code="controller-steers-alone",
        applies=lambda spec, _: (
            spec.controller and (spec.schedule or (spec.privacy and spec.training.min_cohort))
        ),
        why="[controller] sets each round's cohort, so no schedule or minimum can.",
        fix="Remove [schedule] and training.min_cohort, or remove [controller].",
    ),
    Rule(
        code="controller-needs-room",
        applies=lambda spec, facts: (
            spec.controller
            and (
                not exceeds(spec.controller.max_cohort, spec.training.cohort or 0)
                or exceeds(spec.controller.max_cohort, size_of(spec, facts))
            )
        ),
        why="controller.max_cohort must be above training.cohort, and within the population.",
        fix="Change controller.max_cohort.",
    ),
    Rule(
        code="filter-admits-no-round",
        applies=lambda _, facts: not facts.filter_admits_a_round,
        why="Under the controller's Rényi filter, the first round alone is over the budget.",
        fix="Raise privacy.noise_multiplier, or remove it to have it calibrated.",
    ),
    Rule(
        code="local-trust-is-for-one-device",
        applies=lambda spec, _: (
            spec.privacy
            and spec.privacy.trust == "local"
            and spec.privacy.unit in ("account", "person")
        ),
        why="Under local trust each client clips alone, so one {spec.privacy.unit}'s clients "
        "cannot be combined first.",
        fix='Set privacy.unit = "client", or privacy.trust = "central".',
    ),
    Rule(
        code="local-trust-hides-no-size",
        applies=lambda spec, _: (
            spec.privacy
            and spec.privacy.trust != "central"
            and not spec.privacy.is_within_clients
            and spec.training.min_examples > 1
        ),
        why="A client with too few rows would stay silent, which shows the coordinator its size "
        "without any noise.",
        fix="Remove training.min_examples.",
    ),
    Rule(
        code="examples-need-a-public-count",
        applies=lambda spec, facts: (
            spec.privacy
            and spec.privacy.is_within_clients
            and spec.training.min_examples == 1
            and spec.training.batch_size != "full"
            and not facts.resumes_format_1
        ),
        why="DP-SGD samples each {spec.privacy.unit} at the rate training.batch_size / "
        "training.min_examples, and the spec does not say how many a client has at least.",
        fix="Set training.min_examples to a number that may be published and that each client "
        'reaches, or set training.batch_size = "full".',
    ),
    Rule(
        code="examples-must-train-alone",
        applies=lambda spec, facts: (
            spec.privacy and spec.privacy.is_within_clients and facts.needs_batches
        ),
        why="DP-SGD clips each example's own gradient, and BatchNorm mixes the examples.",
        fix="Use GroupNorm or LayerNorm, or freeze the layer and call its eval().",
    ),
    Rule(
        code="examples-must-not-repeat",
        applies=lambda spec, _: (
            spec.privacy
            and spec.privacy.is_within_clients
            and spec.data.partition
            and spec.data.partition.repeat
        ),
        why="data.partition.repeat uses one example several times, and ε would cover only one "
        "copy.",
        fix="Remove data.partition.repeat.",
    ),
    Rule(
        code="blt-is-central",
        applies=lambda spec, _: (
            _is_blt(spec)
            and spec.privacy
            and (spec.privacy.trust != "central" or spec.privacy.is_within_clients)
            and not spec.helper_adds_noise
        ),
        why="Correlated noise is kept and added by the coordinator, and by any helper.",
        fix='Remove privacy.noise, or remove privacy.trust and a privacy.unit of "example" or '
        '"person-at-site".',
    ),
    Rule(
        code="blt-never-aborts",
        applies=lambda spec, _: _is_blt(spec) and spec.training.min_cohort,
        why="Later rounds cancel this round's noise, so every round must be released.",
        fix="Remove training.min_cohort.",
    ),
    Rule(
        code="blt-cohort-cannot-fill",
        applies=lambda spec, facts: (
            (_is_blt(spec) or spec.checks_in)
            and spec.privacy
            and exceeds(
                spec.privacy.min_separation
                * ((is_sampled(spec) and spec.training.cohort) or size_of(spec, facts) or 0),
                size_of(spec, facts),
            )
        ),
        why="The population cannot fill {spec.privacy.min_separation} cohorts in a row with "
        "different clients.",
        fix="Lower privacy.min_separation, or set a smaller training.cohort.",
    ),
    Rule(
        code="separation-needs-blt",
        applies=lambda spec, _: (
            spec.privacy
            and spec.privacy.min_separation > 1
            and not (_is_blt(spec) or spec.checks_in)
        ),
        why="privacy.min_separation is a limit that only correlated noise and check-in rounds use.",
        fix='Set privacy.noise = "blt", or remove it.',
    ),
)

SCORING_RULES = (
    Rule(
        code="evaluation-needs-own-rows",
        applies=lambda spec, _: (
            spec.evaluation and not (spec.data.holdout and spec.data.holdout_by != "clients")
        ),
        why="[evaluation] scores the model on rows that each training client has held out.",
        fix='Set data.holdout, and data.holdout_by = "rows" or "time".',
    ),
    Rule(
        code="controller-needs-updates-alone",
        applies=lambda spec, _: spec.evaluation and spec.controller,
        why="The controller would take the scores of [evaluation] for a part of the update.",
        fix="Remove one of the two sections.",
    ),
    Rule(
        code="stopping-needs-a-loss",
        applies=lambda spec, facts: (
            spec.early_stopping
            and not {
                "test": facts.tested is not False,
                "public": spec.data.test_path or (facts.tested and not spec.data.holdout),
                "clients": spec.evaluation,
            }[spec.early_stopping.watch]
        ),
        why='early_stopping.watch = "{spec.early_stopping.watch}" has no loss to watch.',
        fix='"test" needs test data, "public" data.test_path, and "clients" [evaluation].',
    ),
    Rule(
        code="stopping-is-a-release",
        applies=lambda spec, _: (
            spec.privacy and spec.early_stopping and spec.early_stopping.watch == "test"
        ),
        why="Stopping on an exact loss would let people's test rows choose the model without any "
        "noise.",
        fix='Set early_stopping.watch = "clients" with [evaluation], or "public" if '
        "data.test_path holds nobody's private data.",
    ),
)
