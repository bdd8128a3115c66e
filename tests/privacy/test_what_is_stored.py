import json

import pytest
import safetensors.numpy
from privacy.specs import run
from privacy.watching import largest_stored
from toys import round_log

from hushfed.runs.ledger import Sealed, read_chain


@pytest.mark.parametrize("minimum", [0, 2])
def test_the_ledger_is_the_same_whoever_took_part(tmp_path, minimum):
    settings = {
        "population.size": 60,
        "training": {"rounds": 3, "cohort": 30, "min_cohort": minimum},
    }
    ledgers = []
    for clients in (59, 60):
        run([1.0] * clients, settings, out=tmp_path / str(clients))
        ledgers.append(read_chain(tmp_path / str(clients) / "ledger.sqlite").entries)
    (*first, seal), (*second, other_seal) = ledgers
    assert first == second
    assert seal == Sealed(rounds=3, model_hash=seal.model_hash, epsilon=other_seal.epsilon)
    with safetensors.safe_open(tmp_path / "60/model.safetensors", "numpy") as model:
        assert set(model.metadata()) == {"format", "interface", "ledger_head"}


def test_a_clients_loss_shows_only_in_the_simulators_figures_and_counts_are_marked(tmp_path):
    run([0.0, 0.0, 1e9**0.5], {"training.rounds": 2}, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert largest_stored(tmp_path) < 1000 < summary["population"]["update_norm"]
    assert all(line["operator_only"] for line in round_log(tmp_path))
    assert "outside" in summary["operator_only"]


@pytest.mark.parametrize("seed", [None, 0])
def test_a_seed_makes_a_rehearsal_in_ledger_summary_report_and_verify(tmp_path, cli, seed):
    summary = run([0.0], {"seed": seed}, out=tmp_path).summary
    assert {
        summary["privacy"]["rehearsal"],
        read_chain(tmp_path / "ledger.sqlite").opened.rehearsal,
        "This is a rehearsal" in (tmp_path / "report.html").read_text(),
        "rehearsal" in cli("verify", tmp_path).out,
    } == {seed is not None}
