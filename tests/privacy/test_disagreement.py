import numpy as np
import pytest
import torch
from privacy.specs import private_spec
from privacy.watching import CONTROLLED, Spy, releases
from toys import round_log, send

from hushfed.privacy.steering import Controller
from hushfed.rounds.plan import make_plan
from hushfed.spec.facts import Facts
from hushfed.updates.updates import DenseUpdates


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    ("settings", "v_c", "u_c"),
    [
        ({}, (9 + 4) / 2, (9 + 36) / 2),  # The mean is (3, 6).
        ({"aggregation.clip": 5.0}, (2.25 + 0) / 2, (2.25 + 16) / 2),  # (6, 8) becomes (3, 4).
        ({"aggregation.weighting": "examples"}, (6.75 + 3) / 2, (2.25 + 25) / 2),
    ],
    ids=str,
)
def test_the_log_has_the_hand_worked_values(engine, settings, v_c, u_c, tmp_path):
    send([[0, 4], [6, 8]], settings | {"run.engine": engine}, sizes=[3, 1], out=tmp_path)
    (line,) = round_log(tmp_path)
    assert (line["v_c"], line["u_c"]) == pytest.approx((v_c, u_c), rel=1e-5)
    assert line["v_c_noised"] is line["u_c_noised"] is None


@pytest.mark.parametrize(("answering", "clip"), [(1.0, 1.8), (1.0, "adaptive"), (0.5, 1.8)])
def test_the_private_estimates_are_unbiased(answering, clip):
    rows = np.random.default_rng(0).normal(0.1, 0.15, (int(40 * answering), 100))
    rows *= np.minimum(1, 1.8 / np.linalg.norm(rows, axis=1, keepdims=True))
    settings = CONTROLLED | {"seed": 0, "training.cohort": 40, "controller.max_cohort": 80}
    settings |= {"aggregation": {"clip": clip, "initial_clip": 1.8}}
    settings |= {"population": {"size": 400, "dropout": 1 - answering}}
    spec = private_spec(settings | {"privacy.noise_multiplier": 2.0})
    mechanism = make_plan(spec, Facts()).mechanism
    summed = mechanism.clipper.partial_sum(
        DenseUpdates(torch.tensor(rows)), np.ones(len(rows), int)
    )
    draws = np.array([release.disagreement for release in releases(mechanism, summed, 1500)])
    truth = np.array([rows.var(axis=0).mean(), np.square(rows.mean(axis=0)).mean()])
    errors = draws.std(axis=0) / np.sqrt(len(draws))
    assert (abs(draws.mean(axis=0) - truth) < 4 * errors).all() and (errors < 0.03 * truth).all()


def test_the_controller_is_told_the_noised_values_alone(monkeypatch, tmp_path):
    told = []
    monkeypatch.setattr(Controller, "after", lambda now, *terms: told.append(terms[:2]) or now)
    settings = CONTROLLED | {"seed": 0, "training.cohort": 8, "aggregation.clip": 2.0}
    Spy().run(monkeypatch, tmp_path, settings, [1.0, -0.5] * 5, padding=7)
    (line,) = round_log(tmp_path)
    # Summed over the 8 coordinates, in units of the squared clip.
    assert told == [pytest.approx((2 * line["v_c_noised"], 2 * line["u_c_noised"]))]
    assert line["v_c_noised"] != line["v_c"] and line["u_c_noised"] != line["u_c"]
