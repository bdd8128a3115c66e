"""The commands' twins in Python give what the commands give."""

import json

import numpy as np
import pytest
from toys import blobs

import hushfed
from hushfed.errors import in_keywords
from hushfed.spec.loading import dump_spec


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", **blobs())
    data = {"path": "rows.npz", "encoding": {"classes": [0, 1, 2], "source": "public"}}
    loaded = hushfed.load_spec(
        {"seed": 0, "data": data, "training": {"rounds": 2}, "run": {"threads": 1}}
    )
    (tmp_path / "spec.toml").write_text(dump_spec(loaded))
    return loaded


def test_sweep(spec, cli):
    own = hushfed.sweep(spec, {"training.lr": np.array([0.0, 0.5])}, "a", folds=2)
    command = "sweep spec.toml --grid training.lr=0.0,0.5 --folds 2 --out b --json"
    assert [row["mean"] for row in own["rows"]] == [
        row["mean"] for row in json.loads(cli(*command.split()).out)["rows"]
    ]
    assert own["best"] == {"training.lr": 0.5}
    with pytest.raises(hushfed.InputError, match="resume=True"):
        hushfed.sweep(spec, {"training.lr": [0.1]}, "a")
    with pytest.raises(hushfed.InputError, match="`folds` cannot be 1"):
        hushfed.sweep(spec, {"training.lr": [0.1]}, "c", folds=1)


def test_compare_runs_the_specs_own_loss_and_names_no_error_of_its_outputs(spec, tmp_path):
    (tmp_path / "loss.py").write_text(
        "def loss(output, target):\n    return output.square().mean(1)\n"
    )
    (tmp_path / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 5)\n")
    overrides = {
        "data.holdout": 0.3,
        "model": {"loss": "loss.py:loss", "factory": "model.py:build"},
    }
    found = hushfed.compare(spec, "a", vary={"training.lr": [0]}, seeds=1, overrides=overrides)
    rows = {row["name"]: row["figures"]["loss"]["mean"] for row in found["rows"]}
    assert found["metric"] == "loss" and rows["training.lr=0"] > next(iter(rows.values()))


def test_publish_and_the_advice_of_its_refusal(spec):
    private = {"seed": None, "aggregation": {"clip": 1.0}, "population.size": 20}
    private |= {"privacy": {"noise_multiplier": 2.0, "delta": 1e-5}, "data.encoding.source": "data"}
    hushfed.simulate(hushfed.load_spec(spec, private), out="run")
    with pytest.raises(hushfed.InputError) as refusal:
        hushfed.publish("run", "copy")
    advice = str(refusal.value).split("`")[1]
    eval(advice, {"simulate": hushfed.simulate, "load_spec": hushfed.load_spec})
    assert "model.safetensors" in hushfed.publish("run", "copy")["files"]
    assert hushfed.verify("copy").ok


def test_an_error_advises_keywords_in_python_and_flags_on_the_command_line(spec, cli):
    hushfed.simulate(spec, out="run")
    with pytest.raises(hushfed.InputError, match=r"with resume=True, or choose another `out`\.$"):
        hushfed.simulate(spec, out="run")
    assert (
        "with --resume, or choose another --out."
        in cli("simulate", "spec.toml", "--out", "run").err
    )


def test_other_commands_and_a_users_own_text_stay_as_they_are():
    text = "Run `hushfed budget books --set a=1 --out x` on my--out.csv."
    assert in_keywords(text) == text
