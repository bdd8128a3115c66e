from triggers import CONTROLLER, PRIVATE

SECURE = {"secure_aggregation.max_dropout": 0.2}
HELPER = {
    "secure_aggregation.protocol": "helper",
    "training.sampling": "check-in",
    "training.cohort": 5,
}
TRIGGERS = {
    "helper-needs-check-in": {"secure_aggregation.protocol": "helper"},
    "helper-takes-one-sum": HELPER | {"secure_aggregation.signed": True},
    "helper-noise-is-for-one-device": PRIVATE
    | HELPER
    | {"privacy.trust": "distributed", "privacy.unit": "person"},
    "batch-out-of-range": HELPER | {"training.cohort": 1},
    "distributed-needs-secure-aggregation": PRIVATE | {"privacy.trust": "distributed"},
    "group-cannot-hide": {"secure_aggregation.max_corrupt": 0.95},
    "secure-aborts-break-amplification": PRIVATE | SECURE | {"training.cohort": 5},
    "signers-are-the-population": {"secure_aggregation.signed": True, "population.size": 5},
    "signers-are-single-devices": PRIVATE
    | {"secure_aggregation.signed": True, "privacy.trust": "distributed", "privacy.unit": "person"},
    "narrow-words-need-a-bound": {"secure_aggregation.bits": 32},
    "words-too-narrow": PRIVATE
    | {"secure_aggregation.bits": 16, "privacy.trust": "distributed"}
    | {"privacy.noise_multiplier": 500.0},
    "secure-aggregation-is-local": SECURE | {"run.backend": "ray"},
    "controller-never-aborts": CONTROLLER | SECURE,
}
