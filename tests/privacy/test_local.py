import numpy as np
import pytest
import torch
from privacy.specs import planned, private_spec
from privacy.watching import HUGE, MECHANISMS, OVERFLOWING, Spy
from toys import blobs, round_log

import hushfed
from hushfed.rounds.algorithm import Request
from hushfed.simulation.setup import set_up

LOCAL = MECHANISMS["local"]


@pytest.mark.parametrize("cohort", [None, 10])
def test_a_deviation_of_two_clips_costs_4_377_a_report_at_any_rate(cohort):
    privacy = planned(cohort=cohort, z=2.0, rounds=1, settings=LOCAL)["privacy"]
    assert privacy["epsilon"] == privacy["epsilon_cohort_known"] == pytest.approx(4.377178)
    assert (privacy["adjacency"], privacy["trust"]) == ("replace-one", "local")
    assert not privacy["amplified"]


def test_a_clients_budget_is_spread_over_the_reports_that_it_may_send():
    settings = LOCAL | {"privacy.epsilon": 4.377179, "training.max_participations": 4}
    assert planned(z=None, settings=settings)["privacy"]["noise_multiplier"] == pytest.approx(4)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("sent", [0.0, OVERFLOWING])
def test_each_report_has_noise_of_its_own_before_the_sum(seed, sent, monkeypatch, tmp_path):
    settings = LOCAL | {"seed": seed, "population.size": 20, "aggregation.clip": 0.3}
    (seen,) = Spy().run(monkeypatch, tmp_path, settings | {"run.threads": 2}, [sent] * 9).rounds
    assert seen.partial_sum.total.std() == pytest.approx(0.3 * 9**0.5, rel=0.02)
    assert torch.equal(seen.release.mean, seen.partial_sum.total / 20)


def test_the_coordinator_keeps_the_same_records_whatever_was_sent(monkeypatch, tmp_path):
    settings, records = LOCAL | MECHANISMS["capped"], []
    for sent in (0.0, HUGE, OVERFLOWING):
        spy = Spy().run(monkeypatch, tmp_path / str(sent), settings, [0.0, sent], padding=1)
        records.append((round_log(tmp_path / str(sent)), spy.summary.notes))
    assert records[0] == records[1] == records[2]


@pytest.mark.parametrize("name", ["local", "dp-sgd"])
@pytest.mark.parametrize("seed", [None, 0])
def test_copies_of_a_client_on_ray_workers_repeat_noise_only_in_a_rehearsal(name, seed):
    cloudpickle = pytest.importorskip("ray.cloudpickle")
    spec = private_spec(MECHANISMS[name] | {"seed": seed, "run.engine": "loop"})
    setup = set_up(spec, None, hushfed.Federation.from_tensors(**blobs()))
    sent = cloudpickle.dumps(setup.client_side())
    # The coordinator chooses the whole request. A lower clip must lower the answer with the noise.
    request = Request.to_train(1, torch.zeros(15), bytes(32), clip=1e-9)
    first, second = (
        cloudpickle.loads(sent).partial_sum(request, setup.dataset.clients, np.array([0])).total
        for _ in range(2)
    )
    assert torch.equal(first, second) == (seed is not None)
    assert first.std() > 1e-12
    assert seed is not None or (first - second).norm() > 0.3 * first.norm()
