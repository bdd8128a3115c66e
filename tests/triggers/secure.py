from triggers import CONTROLLER, PRIVATE

SECURE = {"secure_aggregation.max_dropout": 0.2}
TRIGGERS = {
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
