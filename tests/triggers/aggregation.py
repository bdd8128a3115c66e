from pathlib import Path

from triggers import EXAMPLE, FIXED, LOCAL, PRIVATE
from triggers.deployment import SERVED
from triggers.training import HOOKS

MEDIAN, SECURE = {"aggregation.rule": "median"}, {"secure_aggregation": {}}
BITS, GOSSIP = {"compression.bits": 4}, {"gossip": {}}
OWN_ROWS = {"data.holdout": 0.3, "data.holdout_by": "rows"}
LAYERS = OWN_ROWS | {"model.hidden": [3], "personalisation.layers": [-1]}

MEAN = Path(__file__).parents[1] / "rounds/column_mean.py"
TRIGGERS = {
    "hook-needs-a-network": {"model.kind": "trees", "training.update": f"{HOOKS}:update"},
    "section-needs-fedavg": {"training.algorithm": f"{MEAN}:ColumnMean", "compression.bits": 4},
    "capped-needs-cap": {"aggregation.weighting": "capped"},
    "robust-has-no-bound": MEDIAN | PRIVATE,
    "robust-needs-rows": MEDIAN | SECURE,
    "buckets-are-for-hidden-updates": MEDIAN | {"aggregation.buckets": 3},
    "compression-needs-method": {"compression": {}},
    "masks-undo-compression": BITS | SECURE,
    "local-noise-undoes-compression": BITS | LOCAL,
    "memory-couples-fixed-cohorts": PRIVATE | FIXED | {"compression.top_k": 0.1},
    "remedy-is-for-one-device": BITS | PRIVATE | {"privacy.unit": "person"},
    "personal-layers-mix-examples": LAYERS | EXAMPLE,
    "shared-model-is-not-whole": LAYERS | {"evaluation": {}},
    "personalisation-needs-own-rows": {"personalisation": {}},
    "masks-hold-only-numbers": SECURE | {"hostile.attack": "non_finite"},
    "hostile-clients-need-a-seed": PRIVATE | {"hostile": {}},
    "gossip-has-no-coordinator": GOSSIP | {"server.momentum": 0.9},
    "gossip-needs-local-noise": GOSSIP | PRIVATE,
    "gossip-sends-whole-models": GOSSIP | BITS,
    "only-in-simulation": GOSSIP | SERVED,
    "ray-keeps-only-sums": MEDIAN | {"run.backend": "ray"},
}
FACTS = {"only-in-simulation": {"serving": True}}
