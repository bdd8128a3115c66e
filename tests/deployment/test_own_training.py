"""A user's hooks and algorithms in a real run, against the same spec simulated."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from deployment.rig import CENTRAL, SECURE, WAIT, Rig, in_thread, weights
from rounds import own_hooks
from torch.utils.data import TensorDataset

import hushfed

HOOKS, EXAMPLES = Path(own_hooks.__file__), Path(__file__).parents[2] / "examples/algorithms"


@pytest.mark.parametrize(("file", "name"), [("scaffold.py", "Scaffold"), ("kmeans.py", "KMeans")])
def test_an_example_is_served_under_secure_aggregation_and_verified(file, name, tmp_path):
    rig = Rig(tmp_path, CENTRAL | SECURE | {"training.algorithm": f"{EXAMPLES / file}:{name}"})
    served = in_thread(hushfed.serve, rig.enrol().spec, rig.out, port=0, rehearsal=True)
    own = {"algorithm": runpy.run_path(str(EXAMPLES / file))[name]}
    joined = [rig.join("0", **own), *(rig.join(i, code=[EXAMPLES / file]) for i in "12")]
    summary = rig.finish(served, joined)[1]
    assert summary["rounds"]["completed"] == 3 and summary["secure_aggregation"]
    check = hushfed.verify(rig.out)
    assert check.ok and check.epsilon == summary["privacy"]["epsilon"] > 0
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=1e-4)


def test_a_client_runs_its_own_copy_of_the_hooks_and_needs_none_of_the_coordinators(tmp_path):
    server = tmp_path / "server.py"
    server.write_text(f"{HOOKS.read_text()}\n# No client has this file.\n")
    settings = {"training.update": f"{HOOKS}:update", "server.optimizer": f"{server}:adam"}
    rig = Rig(tmp_path, settings | {"model.metrics": [f"{server}:rows"]})
    served = rig.enrol().serve()
    with pytest.raises(hushfed.InputError, match=r"client_update is Python code.*as `code`"):
        limits = {"accept_rehearsal": True, "consent": lambda _: True}
        hushfed.join(rig.invitation("0"), tmp_path / "0.npz", **limits)
    rows = TensorDataset(*(torch.tensor(np.load(tmp_path / "0.npz")[name]) for name in "xy"))
    data = hushfed.Federation.from_dataset(rows, test=rows)
    live = rig.join("0", data, client_update=own_hooks.update, metrics={"rows": own_hooks.rows})
    rig.finish(served, [live, *(rig.join(name, code=[HOOKS]) for name in "12")])
    assert live.result(WAIT)["quality"]["rows"] == len(rows)
    np.testing.assert_allclose(weights(rig.out), weights(rig.simulated()), atol=1e-5)
