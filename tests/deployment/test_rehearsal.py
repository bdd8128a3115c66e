import json

import numpy as np
import pytest
from deployment.rig import CENTRAL, DISTRIBUTED, LOCAL, SECURE, Rig, weights
from toys import round_log

import hushfed

OWN_TEST = {"evaluation": {}, "data.holdout": 0.3, "data.holdout_by": "rows"}
CASES = {
    "plain": {},
    "fixed cohorts": {"training.sampling": "fixed", "training.cohort": 2, "server.momentum": 0.9},
    "adaptive clip": CENTRAL | {"aggregation.clip": "adaptive"},
    "capped": CENTRAL | {"aggregation.weighting": "capped", "aggregation.cap": 8},
    "correlated": CENTRAL | {"privacy.noise": "blt"},
    "local": LOCAL,
    "dp-sgd": CENTRAL | {"privacy.unit": "example", "training.min_examples": 6},
    "secure": SECURE,
    "distributed": DISTRIBUTED,
    "median": {"aggregation.rule": "median"},
    "compressed": {"compression": {"bits": 4, "top_k": 0.3}, "aggregation.clip": 0.1},
    "too few rows": {"training.min_examples": 7},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_a_rehearsal_ends_where_the_simulation_does(tmp_path, settings):
    rig = Rig(tmp_path, settings)
    rig.run()
    simulated = rig.simulated()
    np.testing.assert_allclose(weights(rig.out), weights(simulated), atol=2e-6)
    counts = ("invited", "participating", "completing", "included", "aborted")
    for real, made_up in zip(rig.log, round_log(simulated), strict=True):
        assert [real[key] for key in counts] == [made_up[key] for key in counts]
    assert rig.summary["privacy"] == json.loads((simulated / "summary.json").read_text())["privacy"]
    assert hushfed.verify(rig.out).problems == []
