"""The image example on a few made-up files, with random weights in place of the hub's."""

import runpy
from pathlib import Path

import torch
from PIL import Image

import hushfed

EXAMPLE = Path(__file__).parents[2] / "examples/images"


def test_only_the_head_trains_and_batch_norm_stays_as_it_was(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    script = runpy.run_path(str(EXAMPLE / "run.py"))
    first = script["resnet"].ResNet18()
    monkeypatch.setattr(script["resnet"], "pretrained", lambda: first)
    spec = hushfed.load_spec(EXAMPLE / "images.toml", {"training.cohort": 3})
    monkeypatch.setitem(script["main"].__globals__, "SPEC", spec)
    for folder in ("all/a", "all/b", "all/c", "test"):
        for colour in ("red", "blue"):
            (tmp_path / folder / colour).mkdir(parents=True)
            Image.new("RGB", (40, 30), colour).save(tmp_path / folder / colour / "1.jpg")

    result = script["main"]([f"{tmp_path}/all", f"{tmp_path}/test", "--size=32", "--rounds=2"])
    before, after = first.state_dict(), result.model.state_dict()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "fc.weight",
        "fc.bias",
    }
    assert result.summary["privacy"]["unit"] == "client"
    assert result.summary["privacy"]["epsilon"] <= 4
