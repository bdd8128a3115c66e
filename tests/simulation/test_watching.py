"""Callbacks, data frames and TensorBoard, each against the round log."""

import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from toys import blobs, flat, round_log

import hushfed
from hushfed.simulation import api

SPEC = {
    "seed": 0,
    "data": {"holdout": 0.3},
    "training": {"rounds": 4, "cohort": 5},
    "run": {"evaluate_every": 2},
}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(api, "write_report", lambda _: None)


def simulate(settings=None, **options):
    arrays = blobs()
    data = hushfed.Federation.from_tensors(**arrays, segment=arrays["y"] % 2)
    return hushfed.simulate(hushfed.load_spec(SPEC, settings), data=data, **options)


def test_a_callback_gets_each_logged_line(tmp_path):
    lines = []
    simulate(out=tmp_path, on_round=lines.append)
    assert len(lines) == 4
    assert [line | {"format": 1} for line in lines] == round_log(tmp_path)


def test_a_callback_cannot_change_the_run():
    def meddle(line):
        line.get("quality", {}).clear()
        torch.manual_seed(line["round"])
        return True

    plain, watched = simulate(), simulate(on_round=meddle)
    assert torch.equal(flat(plain.model), flat(watched.model))
    assert plain.summary["quality"] == watched.summary["quality"]


def test_a_run_whose_callback_raised_resumes_with_all_its_rounds(tmp_path):
    with pytest.raises(ZeroDivisionError):
        simulate(out=tmp_path, on_round=lambda line: 1 / (line["round"] - 2))
    resumed = simulate(out=tmp_path, resume=True)
    assert resumed.rounds["round"].to_list() == [1, 2, 3, 4]
    assert torch.equal(flat(resumed.model), flat(simulate().model))


def test_a_callback_that_is_no_function_is_refused_before_training(tmp_path):
    with pytest.raises(hushfed.InputError, match="on_round"):
        simulate(out=tmp_path / "run", on_round=[print])
    assert not (tmp_path / "run").exists()


def test_the_frames_hold_the_log_and_the_segments():
    lines = []
    result = simulate(on_round=lines.append)
    losses = [line.get("quality", {}).get("loss") for line in lines]
    assert result.rounds["quality.loss"].to_list() == losses
    assert [loss is None for loss in losses] == [True, False, True, False]
    segments = result.summary["quality"]["segments"]
    assert result.segments.select("segment", "loss").rows() == [
        (name, segments[name]["loss"]) for name in ("0", "1")
    ]
    assert simulate({"data.holdout": None}).segments.is_empty()


def test_tensorboard_reads_back_the_log(tmp_path):
    simulate({"run.tensorboard": True}, out=tmp_path)
    [file] = (tmp_path / "tensorboard").iterdir()
    values = [(e.step, v) for e in EventFileLoader(str(file)).Load() for v in e.summary.value]
    found = {(value.tag, step): value.tensor.float_val[0] for step, value in values}
    for line in round_log(tmp_path):
        assert found["round/invited", line["round"]] == line["invited"]
        loss = line.get("quality", {}).get("loss")
        assert found.get(("quality/loss", line["round"])) == pytest.approx(loss)
    assert all("outside the privacy" in value.metadata.summary_description for _, value in values)


def test_a_refusal_or_a_missing_extra_leaves_no_folder(tmp_path, monkeypatch):
    with pytest.raises(hushfed.SpecError, match="cohort-too-large"):
        simulate({"run.tensorboard": True, "training.cohort": 99}, out=tmp_path / "run")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(hushfed.SpecError, match=r'pip install "hushfed\[tensorboard\]"'):
        simulate({"run.tensorboard": True}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
