"""For each rule, settings that break it alone. A file here goes with a file of rules.

Each has `TRIGGERS`, by the rule's code. It may have `MODELS`, for rules that need a certain model,
and `FACTS`, for those that `plan` cannot meet.
"""

PRIVATE = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 5.0, "aggregation.clip": 1.0}
FIXED = {"training.sampling": "fixed", "training.cohort": 5}
PARTITION = {"data.partition.clients": 2}
REPEAT = PARTITION | {"data.partition.repeat": True}
SCHEDULE = {"training.cohort": 5, "schedule": {"from_round": [2], "cohort": [8]}}
CONTROLLER = PRIVATE | {"training.cohort": 5, "controller.max_cohort": 9, "privacy.epsilon": 8.0}
LOCAL, EXAMPLE = (
    PRIVATE | {"privacy.trust": "local"},
    PRIVATE | {"privacy.unit": "example", "training.batch_size": "full"},
)
BLT = PRIVATE | {"privacy.noise": "blt"}
