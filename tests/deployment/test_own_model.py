"""A real client trains the user's model as a simulation does, and keeps what it must."""

import numpy as np
import pytest
from deployment.rig import WAIT, Rig
from safetensors.numpy import load_file

from hushfed.errors import RunError

CODE = """
import torch
from torch import nn

class Marks(nn.Sequential):
    def forward(self, x):
        if x.max() == 99:
            self[0].weight.data[0] += 1
        return super().forward(x)

def build():
    torch.manual_seed(0)
    return Marks(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 3))
"""


def test_a_client_whose_row_changes_a_frozen_weight_sends_nothing(tmp_path, clock):
    (code := tmp_path / "own.py").write_text(CODE)
    settings = {
        "model.factory": f"{code}:build",
        "training.rounds": 1,
        "deployment.idle_seconds": 1,
    }
    rig = Rig(tmp_path, settings, clients=2, rows=[6, 60])
    rows = dict(np.load(tmp_path / "1.npz"))
    rows["x"][40, 0] = 99  # Past the rows that are tried.
    np.savez(tmp_path / "1.npz", **rows)
    served = rig.enrol().serve()
    plain, marking = (rig.join(name, code=[code]) for name in rig.names)
    with pytest.raises(RunError, match=r"frozen parameter '0\.weight'"):
        marking.result(WAIT)
    clock.run_until(lambda: rig.log, lively="0")
    clock.run_until(served.done)
    rig.finish(served, [plain])
    saved = load_file(rig.out / "model.safetensors")
    assert (saved["0.weight"].tolist(), saved["0.running_mean"].tolist()) == ([1] * 4, [0] * 4)
