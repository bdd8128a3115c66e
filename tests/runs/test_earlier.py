"""Earlier checkpoints, and going back to one without rolling the ledger back."""

import shutil
from itertools import pairwise

import pytest
from msgspec.structs import replace
from toys import Constant, senders

import hushfed
from hushfed.rounds.fleet import RoundLeftOpen
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.earlier import earlier_rounds, keep, rewind
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import read_chain
from hushfed.simulation.fleet import SimulatedFleet

# Each round adds the clip, 1, to the model's one weight.
SPEC = {
    "training": {"rounds": 4, "batch_size": "full", "lr": 0.5},
    "aggregation": {"clip": 1.0},
    "privacy": {"delta": 1e-5, "noise_multiplier": 1.0},
    "population": {"size": 200},
    "run": {"keep_checkpoints": 8},
}


def run(out, settings=None):
    spec, data = hushfed.load_spec(SPEC, settings), senders([100.0] * 200)
    result = hushfed.simulate(spec, Constant(), data, out=out, resume=True)
    return round(result.model.value.item()), result.summary["privacy"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("earlier")
    return out, run(out)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_a_finished_run_goes_back_at_the_same_epsilon_and_says_so(finished, out, cli):
    rows = read_chain(out / "ledger.sqlite").rows
    assert "0, 1, 2, 3, 4" in cli("rewind", out).out
    assert cli("rewind", out, "--to", 1).status == 0
    assert "--resume" in hushfed.verify(out).problems[0]

    assert (finished[1][0], run(out)) == (4, (1, finished[1][1]))
    checked = hushfed.verify(out)
    assert checked.ok
    assert any("went back" in caveat for caveat in checked.caveats)
    assert read_chain(out / "ledger.sqlite").rows[: len(rows)] == rows


def test_later_rounds_build_on_the_earlier_model_and_it_goes_back_only_once(out):
    rewind(out, 1)

    assert run(out, {"training.rounds": 6})[0] == 3
    value, privacy = run(out, {"training.rounds": 7})
    assert (value, privacy["charges"]) == (4, 7)


def test_an_open_check_in_round_closes_on_the_model_that_was_sent_out(tmp_path, monkeypatch):
    sent = []

    def stopping(fleet, request, invited, receipt, real=SimulatedFleet.sum):
        sent.append(round(request.params.item()))
        if len(sent) == 3:
            raise RoundLeftOpen
        return real(fleet, request, invited, receipt)

    monkeypatch.setattr(SimulatedFleet, "sum", stopping)
    settings = {"training.sampling": "check-in", "training.cohort": 200, "privacy.noise": "blt"}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, settings)
    rewind(tmp_path, 1)
    value, privacy = run(tmp_path, settings)

    assert (sent, value, privacy["charges"]) == ([0, 1, 2, 2, 1], 2, 4)
    assert hushfed.verify(tmp_path).ok
    _, arrays = read_checkpoint(tmp_path / "earlier" / "round-2.safetensors")
    assert all(name.startswith("server/") for name in arrays)  # No state of the noise.


def test_few_are_kept_and_they_reach_back_to_the_start(out, tmp_path):
    folder, (position, arrays) = (
        RunFolder(tmp_path),
        read_checkpoint(out / "checkpoint.safetensors"),
    )
    for number in range(101):
        keep(folder, replace(position, round=number), arrays, 8)

    ages = [100 - number for number in reversed(earlier_rounds(folder))]
    assert (len(ages), ages[0], ages[-1]) == (8, 0, 100)
    assert all(older <= 4 * newer + 8 for newer, older in pairwise(ages)), ages


def test_a_round_that_was_not_kept_or_is_damaged_is_refused_and_nothing_changes(out):
    with pytest.raises(hushfed.InputError, match="Choose one of 0, 1, 2, 3, 4"):
        rewind(out, 9)
    (out / "earlier" / "round-2.safetensors").write_bytes(b"spoilt")
    with pytest.raises(hushfed.RunError, match="damaged"):
        rewind(out, 2)

    assert hushfed.verify(out).ok
