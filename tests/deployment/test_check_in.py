"""Check-in rounds between clients that are never awake together."""

import numpy as np
import pytest
from deployment.rig import CENTRAL, CHECK_IN, LOCAL, Rig, weights

import hushfed

BLT = CENTRAL | {"privacy.noise": "blt"}
STAGED = CENTRAL | {"data.encoding.scale": "private", "scaling.rounds": 2, "model.kind": "trees"}


@pytest.mark.parametrize(
    "settings",
    [{}, BLT, LOCAL, STAGED],
    ids=["plain", "blt", "local", "trees"],
)
def test_clients_that_come_one_by_one_train_the_simulators_model(tmp_path, settings):
    rig = Rig(tmp_path, CHECK_IN | settings).enrol()
    outcomes = rig.take_turns(rig.serve())
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=2e-5)
    assert [outcome["rounds"] for outcome in outcomes] == [3] * 3
    assert hushfed.verify(rig.out, [outcome["receipt"] for outcome in outcomes]).ok


def test_clients_that_stay_get_the_final_model_and_predict_with_it(tmp_path, cli):
    rig = Rig(tmp_path, CHECK_IN | CENTRAL, rehearsal=False)
    outcomes, summary = rig.run()
    assert {outcome["stopped"] for outcome in outcomes} == {"finished"}
    assert outcomes[0]["epsilon_spent"] == pytest.approx(summary.privacy.epsilon)
    for name, folder in (("own.csv", outcomes[0]["final"]), ("run.csv", rig.out)):
        assert cli("predict", folder, tmp_path / "0.npz", "--out", tmp_path / name).status == 0
    assert (tmp_path / "own.csv").read_text() == (tmp_path / "run.csv").read_text()
