from triggers import LOCAL, PRIVATE

TIMED = {"population.devices.all.examples_per_second": 1.0}

TRIGGERS = {
    "population-unknown": {},
    "shares-must-add-up": {"population.devices": {"old": {"share": 0.5}, "new": {"share": 0.4}}},
    "dealt-devices-need-a-seed": PRIVATE
    | TIMED
    | {"population.devices.all.spread": 0.5, "population.deadline": 5.0},
    "check-in-devices-follow-rows": PRIVATE
    | {
        "training.sampling": "check-in",
        "training.cohort": 5,
        "population.devices.old.availability": 0.5,
    },
    "absences-break-amplification": PRIVATE
    | {"training.cohort": 19, "training.min_cohort": 1, "population.devices.all.availability": 0.9},
    "clock-couples-clients": PRIVATE | TIMED | {"population.devices.all.availability": [1.0, 0.5]},
    "local-trust-hides-no-lateness": LOCAL | TIMED | {"population.deadline": 5.0},
}
