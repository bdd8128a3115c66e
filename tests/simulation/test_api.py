import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from toys import Constant, blobs, flat, senders

import hushfed

SPEC = {"seed": 0, "training": {"rounds": 2}}
PRIVATE = {"privacy": {"delta": 1e-5, "noise_multiplier": 1.0}, "aggregation.clip": 1.0}
DATA = hushfed.Federation.from_tensors(**blobs())


def test_the_public_names():
    errors = {"HushfedError", "InputError", "SpecError", "DataError", "ModelError", "RunError"}
    names = {"load_spec", "Spec", "plan", "simulate", "verify", "Federation", "audit"}
    names |= {"join", "withdraw", "predict", "publish", "sweep", "compare", "serve"}
    names |= {"Algorithm", "Query", "Release", "Client"}
    assert set(dir(hushfed)) == set(hushfed.__all__) == names | errors
    assert all(getattr(hushfed, name).__doc__ for name in hushfed.__all__)
    assert all(issubclass(getattr(hushfed, name), hushfed.HushfedError) for name in errors)
    assert not hasattr(hushfed, "train")


def test_simulate_changes_nothing_of_the_callers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(4, 3)
    weights, generator, threads = flat(model), torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        result = hushfed.simulate(SPEC, model=model, data=DATA)
    assert not torch.equal(flat(result.model), weights)
    assert torch.equal(flat(model), weights)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (torch.get_num_threads(), model.weight.grad) == (threads, None)
    assert not list(tmp_path.iterdir())


def test_simulate_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(hushfed.simulate, SPEC, data=DATA).result()
    assert result.summary["stopped"] == "rounds"


def test_plan_foresees_the_cost():
    planned = hushfed.plan(SPEC, data=DATA).summary
    cost = hushfed.simulate(SPEC, data=DATA).summary["cost"]
    assert planned["cost"].pop("bytes_of_data") == 20 * 6 * (4 * 4 + 8)  # Floats and a label.
    assert planned["cost"] == {"client_updates": 40, "bytes_up": 2400, "bytes_down": 2400}
    assert planned["cost"].items() <= cost.items()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"aggregation.clip": 1.0}, "guarantees nothing"),
        ({"training.sampling": "all", "training.cohort": 2}, "training.cohort has no effect"),
        ({"aggregation.cap": 2}, "aggregation.cap has no effect"),
        ({"model.kind": "linear", "model.hidden": [2]}, "model.hidden has no effect"),
        ({"population.size": 30}, "the data has 20 clients"),
        (PRIVATE, "size was counted in the data"),
        (PRIVATE, "came from the data"),
        (PRIVATE | {"privacy.delta": 0.05}, "exposed in full"),
    ],
)
def test_a_note_warns_of_what_is_not_refused(settings, words):
    notes = hushfed.plan(hushfed.load_spec(SPEC, settings), data=DATA).summary["notes"]
    assert sum(words in note for note in notes) == 1
    assert hushfed.plan(SPEC, data=DATA).summary["notes"] == []


def test_misuse_is_an_input_error():
    with pytest.raises(hushfed.InputError, match="Give it as out"):
        hushfed.simulate(SPEC, data=DATA, resume=True)
    with pytest.raises(hushfed.InputError, match="Federation"):
        hushfed.simulate(SPEC, data=blobs())


@pytest.mark.parametrize(("presses", "summarised"), [(1, True), (2, False)])
def test_ctrl_c_raises_and_leaves_a_folder_to_resume(presses, summarised, tmp_path):
    left = list(range(presses))

    class Interrupts(Constant):
        def forward(self, x):
            while left and (tmp_path / "rounds.jsonl").exists():
                left.pop()
                signal.raise_signal(signal.SIGINT)
            return super().forward(x)

    spec = hushfed.load_spec(SPEC, {"run.threads": 1})
    # A shell starts a background job with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hushfed.simulate(spec, Interrupts(), senders([1.0]), out=tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (tmp_path / "summary.json").exists() == summarised
    result = hushfed.simulate(spec, Interrupts(), senders([1.0]), out=tmp_path, resume=True)
    assert flat(result.model).item() == pytest.approx(1 - 0.8**2)
    assert hushfed.verify(tmp_path).ok
