from torch import nn

from triggers import BLT, CONTROLLER, EXAMPLE, FIXED, LOCAL, PRIVATE, REPEAT, SCHEDULE

OWN_ROWS = {"data.holdout": 0.3, "data.holdout_by": "rows"}
TRIGGERS = {
    "privacy-needs-clip": PRIVATE | {"aggregation.clip": None},
    "privacy-needs-target": PRIVATE | {"privacy.noise_multiplier": None},
    "privacy-needs-bounded-weights": PRIVATE | {"aggregation.weighting": "examples"},
    "privacy-needs-fixed-buffers": PRIVATE,
    "privacy-needs-fixed-spectral-norm": PRIVATE,
    "participation-limit-couples-clients": PRIVATE | FIXED | {"training.max_participations": 1},
    "min-cohort-breaks-amplification": PRIVATE | {"training.cohort": 5, "training.min_cohort": 4},
    "epsilon-out-of-reach": PRIVATE
    | {"privacy.noise_multiplier": None, "privacy.epsilon": 1e-9, "privacy.delta": 1e-20},
    "budget-buys-no-round": PRIVATE | {"privacy.epsilon": 0.01},
    "noise-schedule-needs-privacy": {"schedule": {"from_round": [2], "noise": [2.0]}},
    "steering-needs-central-noise": LOCAL | {"aggregation.clip": "adaptive"},
    "controller-needs-filter": CONTROLLER | {"privacy.epsilon": None},
    "controller-steers-alone": CONTROLLER | SCHEDULE,
    "controller-needs-room": CONTROLLER | {"controller.max_cohort": 5},
    "filter-admits-no-round": CONTROLLER | {"privacy.epsilon": 0.01},
    "local-trust-is-for-one-device": LOCAL | {"privacy.unit": "person"},
    "local-trust-hides-no-size": LOCAL | {"training.min_examples": 2},
    "examples-need-a-public-count": EXAMPLE | {"training.batch_size": 4},
    "examples-must-train-alone": EXAMPLE,
    "examples-must-not-repeat": EXAMPLE | REPEAT | {"data.partition.examples": 2},
    "blt-is-central": BLT | LOCAL,
    "blt-never-aborts": BLT | {"training.min_cohort": 1},
    "blt-cohort-cannot-fill": BLT | FIXED | {"privacy.min_separation": 5},
    "separation-needs-blt": PRIVATE | {"privacy.min_separation": 2},
    "evaluation-needs-own-rows": {"evaluation.window": 1},
    "controller-needs-updates-alone": CONTROLLER | OWN_ROWS | {"evaluation.window": 1},
    "stopping-needs-a-loss": {"early_stopping.patience": 1},
    "stopping-is-a-release": PRIVATE | OWN_ROWS | {"early_stopping.patience": 1},
}
MODELS = {
    "privacy-needs-fixed-buffers": nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)),
    "privacy-needs-fixed-spectral-norm": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "examples-must-train-alone": nn.Sequential(
        nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3)
    ),
}
