"""What a claim may say when its rounds are secure sums."""

import msgspec
import numpy as np
import pytest
from privacy.specs import planned, run
from privacy.watching import HUGE, MECHANISMS, OVERFLOWING, Spy
from toys import flat, round_log, send

import hushfed
from hushfed.privacy.aborts import secure_sum_failure
from hushfed.privacy.sampling import Fixed, Poisson
from hushfed.privacy.statement import Statement
from hushfed.runs.folder import RunFolder
from hushfed.runs.publication import published_copy
from hushfed.secagg.sizing import policy_of, size_group
from hushfed.simulation import fleet

SECURE = MECHANISMS["secure"]


def sentences(settings):
    privacy = planned(settings=settings)["privacy"]
    return " ".join(msgspec.convert(privacy, Statement).sentences())


def test_each_claim_says_what_the_coordinator_sees():
    skipped, shared = {"secure_aggregation.masks": False}, MECHANISMS["distributed"]
    assert "no guarantee against the coordinator, which sees the exact sum" in sentences(SECURE)
    assert "which sees each update" in sentences(SECURE | skipped)
    assert "coordinator included as long as it follows the protocol" in sentences(shared)
    assert "not against the coordinator" in sentences(shared | skipped)
    assert "coordinator included" not in sentences(shared | skipped)


@pytest.mark.parametrize("bits", [16, 32, 64])
@pytest.mark.parametrize("sent", [1.0, HUGE, OVERFLOWING])
def test_rounding_never_takes_a_client_past_the_clip(bits, sent, monkeypatch, tmp_path):
    update = np.sin(np.arange(3000)) * sent / 20
    settings = SECURE | {"secure_aggregation.bits": bits, "training.rounds": 3}
    spy = Spy().run(monkeypatch, tmp_path, settings, [update, *np.zeros((2, 3000))], padding=1)
    for seen in spy.rounds:
        norm = float(seen.partial_sum.total.norm())
        assert 0.99 < norm <= 1 if seen.partial_sum.included == 3 else norm == 0


def test_central_noise_is_the_same_with_and_without_it(monkeypatch, tmp_path):
    runs = [
        Spy().run(monkeypatch, tmp_path / name, MECHANISMS[name] | {"seed": 3}, [0.3, -2.0, 0.1])
        for name in ("all", "secure")
    ]
    assert runs[0].updates.std() == pytest.approx(1 / 3, rel=0.02)
    assert np.abs(runs[0].updates - runs[1].updates).max() < 1e-4


def test_an_amplified_claim_pays_for_failed_sums_or_is_refused():
    roomy = {"secure_aggregation.max_dropout": 0.6, "population.dropout": 0.05}
    assert planned(settings=roomy)["privacy"]["epsilon"] == pytest.approx(7.05, abs=0.01)
    tight = roomy | {"secure_aggregation.max_dropout": 0.1}
    with pytest.raises(hushfed.SpecError, match="secure-aborts-break-amplification"):
        planned(settings=tight)
    assert planned(settings=tight | {"privacy.amplification": False})["privacy"]["epsilon"] > 90


@pytest.mark.parametrize("sampler", [Poisson(40, 8), Fixed(40, 8)])
def test_the_chance_of_a_failed_sum_is_that_of_a_simulation(sampler):
    settings = {"training.cohort": 8, "training.sampling": sampler.name, "population.dropout": 0.1}
    spec, rng = hushfed.load_spec({"secure_aggregation": {}}, settings), np.random.default_rng(0)
    sizes = rng.binomial(40, 0.2, 20_000) if sampler.name == "poisson" else np.full(20_000, 8)
    sizings = (size_group(size, policy_of(spec, 40)) for size in sizes.tolist())
    failed = np.mean([not s or rng.binomial(s.clients, 0.1) > s.dropouts for s in sizings])
    assert failed - 0.01 < secure_sum_failure(spec, sampler, 40) < failed + 0.02


def test_an_abort_that_the_claim_ruled_out_is_flagged_and_stops_publishing(monkeypatch, tmp_path):
    monkeypatch.setattr(fleet, "before_upload", lambda *_: dict.fromkeys(range(20), 0))
    settings = SECURE | {"training.sampling": "fixed", "training.cohort": 5, "population.size": 20}
    summary = run([0.0] * 20, settings, out=tmp_path / "run").summary
    assert summary["privacy"]["epsilon"] == summary["privacy"]["epsilon_cohort_known"]
    assert not summary["privacy"]["amplified"] and summary["rounds"]["aborted"] == 1
    assert any("only the ε for known cohorts holds" in note for note in summary["notes"])
    with (
        pytest.raises(hushfed.InputError, match="Rounds aborted"),
        published_copy(RunFolder(tmp_path / "run"), tmp_path / "out"),
    ):
        pass


def test_correlated_noise_goes_on_through_a_failed_sum(monkeypatch, tmp_path):
    settings = SECURE | {"privacy.noise": "blt", "population.dropout": 0.4, "training.rounds": 6}
    spy = Spy().run(monkeypatch, tmp_path, settings | {"seed": 0}, [1.0] * 4, padding=1)
    failed = [line for line in round_log(tmp_path) if line["secure_aborts"]]
    assert len(spy.rounds) == 6 and failed and not any(line["included"] for line in failed)


def test_a_client_with_nothing_to_add_does_not_count_towards_the_floor(tmp_path):
    settings = {"secure_aggregation.max_dropout": 0.34, "training.min_cohort": 0}
    send([1.0, 1e15, 1e15], settings, out=tmp_path / "alone")
    assert round_log(tmp_path / "alone")[0]["aborted"]
    assert flat(send([1.0, 3.0, 1e15], settings, out=tmp_path / "pair").model).tolist() == [2.0]
    assert round_log(tmp_path / "pair")[0]["rejected"] == 1


def test_under_central_noise_no_sum_of_weights_travels(monkeypatch, tmp_path):
    capped = SECURE | {"aggregation.weighting": "capped", "aggregation.cap": 8}
    summed = Spy().run(monkeypatch, tmp_path, capped, [1.0] * 3, padding=1).rounds[0].partial_sum
    assert summed.weight == 3 and float(summed.total[0]) == pytest.approx(3 * 2 / 8, rel=1e-4)
