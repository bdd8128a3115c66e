from pathlib import Path

from triggers import EXAMPLE, FIXED, SCHEDULE

HOOKS = Path(__file__).parents[1] / "rounds" / "own_hooks.py"

CHECK_IN = {"training.sampling": "check-in", "training.cohort": 5}
TRIGGERS = {
    "too-many-local-epochs": {"training.local_epochs": 10**12},
    "too-many-personal-epochs": {"personalisation.alone_epochs": 10**12},
    "check-in-needs-one-message": CHECK_IN | {"secure_aggregation.max_dropout": 0.3},
    "check-in-rounds-are-alike": CHECK_IN | {"schedule": {"from_round": [2], "cohort": [8]}},
    "check-in-cannot-fill": CHECK_IN | {"training.max_participations": 1, "training.rounds": 9},
    "kind-or-factory": {"model.kind": "mlp", "model.factory": "model.py:build"},
    "nobody-eligible": {"training.min_examples": 7},
    "sampling-needs-cohort": {"training.sampling": "poisson"},
    "cohort-too-large": {"training.cohort": 19, "data.holdout": 0.1},
    "fixed-needs-whole-population": FIXED | {"population.size": 21},
    "min-cohort-unreachable": FIXED | {"training.min_cohort": 6},
    "momentum-needs-sgd": {"training.optimizer": "adam", "training.momentum": 0.9},
    "proximal-overshoots": {"training.lr": 0.5, "training.proximal": 4},
    "loss-fits-task": {"data.task": "classification", "model.loss": "mse"},
    "key-of-another-loss": {"model.quantiles": [0.5]},
    "own-optimizer-is-whole": {"server.optimizer": f"{HOOKS}:adam", "server.lr": 0.5},
    "own-update-is-whole": {"training.update": f"{HOOKS}:update", "training.proximal": 0.1},
    "own-algorithm-is-whole": {
        "training.algorithm": f"{HOOKS.with_name('column_mean.py')}:ColumnMean",
        "server.optimizer": f"{HOOKS}:adam",
    },
    "own-update-needs-whole-clients": EXAMPLE | {"training.update": f"{HOOKS}:update"},
    "schedule-in-order": SCHEDULE | {"schedule": {"from_round": [3, 2], "cohort": [8, 9]}},
    "schedule-needs-values": SCHEDULE | {"schedule": {"from_round": [2, 3], "cohort": [8]}},
    "scheduled-cohort-fits": SCHEDULE | {"schedule": {"from_round": [2], "cohort": [21]}},
    "cuda-is-local": {"run.device": "cuda", "run.backend": "ray"},
}
