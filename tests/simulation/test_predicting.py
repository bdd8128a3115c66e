"""`hushfed.predict` on results, folders, frames and tensors, and the model that `on_round` gets."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from torch import nn
from toys import blobs, flat

import hushfed

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
X, Y, CLIENT = (torch.tensor(array) for array in blobs().values())
DATA = hushfed.Federation.from_tensors(X, Y, CLIENT)
FRAME = pl.DataFrame(
    {
        "home": CLIENT.numpy(),
        "area": 90 + 20 * X[:, 0].numpy(),
        "roof": np.array(["a", "b", "c"])[Y],
    }
).with_columns(kwh=pl.col("area") * 3)
HOMES = hushfed.Federation.from_frame(FRAME, client="home", target="kwh", test=FRAME)


def run(settings=None, model=None, data=DATA, **more):
    spec = hushfed.load_spec({"seed": 0, "training": {"rounds": 3}}, settings)
    return hushfed.simulate(spec, model, data, **more)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.kind": "trees"},
        {"model.loss": "poisson", "training.lr": 0.001},
        {"model.loss": "pinball"},
    ],
)
def test_a_result_a_folder_and_the_command_agree_in_the_targets_units(settings, cli, tmp_path):
    result = run(settings, data=HOMES, out=tmp_path / "run")
    rows = FRAME.drop("kwh").select("roof", "area", "home")
    rows.write_parquet(file := tmp_path / "rows.parquet")
    cli("predict", tmp_path / "run", file, "--out", tmp_path / "command.parquet")
    expected = pl.read_parquet(tmp_path / "command.parquet")
    assert_frame_equal(result.predict(rows), expected)
    assert_frame_equal(
        hushfed.predict(tmp_path / "run", pd.DataFrame(rows.to_dict(as_series=False))), expected
    )
    error = (expected["prediction"] - FRAME["kwh"]).abs().mean()
    assert error == pytest.approx(result.summary["quality"]["mae"], 1e-4)
    assert ("quantile_0.9" in expected) == ("pinball" in settings.values())


def test_a_live_model_is_given_again_for_a_folder(tmp_path):
    model = nn.Linear(4, 3)
    before, result = flat(model), run(model=model, out=tmp_path)
    assert result.predict(X)["prediction"].to_list() == result.model(X).argmax(1).tolist()
    assert_frame_equal(hushfed.predict(tmp_path, X.numpy(), model=model), result.predict(X))
    assert flat(model).equal(before)
    with pytest.raises(hushfed.InputError, match="as model"):
        hushfed.predict(tmp_path, X)
    with pytest.raises(hushfed.DataError, match="Give x as a tensor"):
        result.predict(FRAME)


def test_labels_and_outputs_that_only_their_loss_understands():
    data = hushfed.Federation.from_tensors(X, (X[:, :2] > 0).long(), CLIENT)
    result = run({"model.loss": "multi_label"}, data=data)
    chances = result.predict(X).select("probability_0", "probability_1").to_numpy()
    np.testing.assert_allclose(chances, result.model(X).detach().sigmoid(), rtol=1e-5)

    class Two(nn.Linear):
        def forward(self, x):
            return super().forward(x).split([3, 2], 1)

    result = run(model=Two(4, 5), loss=lambda both, y: nn.functional.cross_entropy(both[0], y))
    np.testing.assert_allclose(result.predict(X), torch.cat(result.model(X), 1).detach(), rtol=1e-5)


def test_an_algorithms_state_is_applied_by_its_own_code(tmp_path):
    result = run({"training.algorithm": f"{EXAMPLES}/kmeans.py:KMeans"}, out=tmp_path / "a")
    nearest = torch.cdist(X, result.model.centres).argmin(1).tolist()
    assert result.predict(X)["prediction"].to_list() == nearest and len(set(nearest)) > 1
    assert hushfed.predict(tmp_path / "a", X, trust_code=True)["prediction"].to_list() == nearest
    with pytest.raises(hushfed.InputError, match="trust_code=True"):
        hushfed.predict(tmp_path / "a", X)

    live = runpy.run_path(f"{EXAMPLES}/kmeans.py")["KMeans"]
    run(algorithm=live, out=tmp_path / "b")
    assert hushfed.predict(tmp_path / "b", X, algorithm=live)["prediction"].to_list() == nearest
    with pytest.raises(hushfed.InputError, match="as algorithm"):
        hushfed.predict(tmp_path / "b", X)


def test_an_algorithm_that_trains_the_model_needs_no_code_to_predict(tmp_path):
    result = run({"training.algorithm": f"{EXAMPLES}/scaffold.py:Scaffold"}, out=tmp_path)
    assert (
        hushfed.predict(tmp_path, X)["prediction"].to_list() == result.model(X).argmax(1).tolist()
    )


def test_on_round_gets_a_copy_of_the_current_model_if_it_asks():
    seen = []

    def watch(line, model):
        seen.append(flat(model))
        nn.init.zeros_(next(model.parameters()))

    result = run(on_round=watch)
    assert seen[1].equal(flat(run({"training.rounds": 2}).model))
    assert seen[2].equal(flat(result.model)) and seen[2].equal(flat(run().model))
    run(on_round=lambda line, other="default": seen.append(other))
    assert seen[3:] == ["default"] * 3
