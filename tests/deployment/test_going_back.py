"""What a served run does about clients that have too few rows, or that spoil its model."""

import numpy as np
import pytest
from deployment.rig import CENTRAL, CHECK_IN, WAIT, Rig, weights

import hushfed
from hushfed.runs.checkpoint import read_checkpoint


@pytest.mark.parametrize("rounds", [CHECK_IN, {}], ids=["check-in", "sampled"])
def test_a_finished_run_goes_back_without_its_clients_and_verifies(tmp_path, cli, rounds):
    rig = Rig(tmp_path, rounds | CENTRAL | {"training.rounds": 3}, rehearsal=False)
    outcomes, spent = rig.run()[0], rig.summary["privacy"]
    assert cli("rewind", rig.out, "--to", 1, "--json").json["rounds"] == [0, 1, 2, 3]
    rig.spec = hushfed.load_spec(rig.spec, {"deployment.idle_seconds": 0.5})
    rig.serve().result(WAIT)

    earlier = read_checkpoint(rig.out / "earlier" / "round-1.safetensors")[1]["server/params"]
    np.testing.assert_array_equal(np.sort(weights(rig.out)), np.sort(earlier))
    assert rig.summary["privacy"] == spent
    assert hushfed.verify(rig.out, [outcome["receipt"] for outcome in outcomes]).ok


def test_a_client_with_too_few_rows_weighs_as_little_as_in_the_simulator(tmp_path):
    settings = {"training.min_examples": 7, "aggregation.weighting": "equal"}
    rig = Rig(tmp_path, CHECK_IN | settings).enrol()
    rig.take_turns(rig.serve())

    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=2e-5)
