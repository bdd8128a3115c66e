"""A curve's points lie where its labels say."""

import numpy as np
import pytest

from hushfed.report.audit import _curve
from hushfed.report.curves import curve
from hushfed.runs.audit_record import Result


@pytest.mark.parametrize(
    ("values", "log"),
    [
        ([0.3, 0.71, 0.62], False),
        ([5.0], False),
        ([0.0, 0.0], False),
        ([-2.0, -2.0], False),
        ([1000.0, 1000.2, 1000.1], False),
        ([3e30, 1.0], False),
        ([1e-9, 0.02, 300.0], True),
        ([1.0, 1.0], True),
    ],
)
def test_a_value_can_be_read_back_from_the_labels(values, log):
    drawn, scale = curve(list(enumerate(values, 1)), "", log=log), np.log10 if log else np.array
    heights, labels = zip(*reversed(drawn.levels), strict=True)
    levels = scale([float(label) for label in labels])
    read = np.interp([y for _, y in drawn.points], heights, levels)
    assert read == pytest.approx(scale(values), abs=np.ptp(levels) / 1000)
    assert 2 <= len(set(labels)) == len(labels) <= 7


def test_a_long_run_is_thinned_and_keeps_its_last_round():
    drawn = curve([(n, n / 1e5) for n in range(1, 100_001)], "", unit="%")
    assert (len(drawn.points) <= 501, drawn.points[-1]) == (True, (100, 0))
    assert (drawn.levels[-1], drawn.ticks[-1]) == ((0, "100%"), (100, "100,000"))


def test_an_audits_chart_has_each_prior_on_a_logarithmic_axis():
    same = {"steps": 1, "cohort": 1, "noise": False, "attack": "reconstruction", "clients": 3}
    same |= {"spread": 0.25, "prior_only": 0.25, "prior_only_spread": 0.0, "batch_average": 0.5}
    scores = {"none": [0.5, 0.25, 0.0], "learnt": [1.0, 0.75, 0.5]}
    results = [
        Result(batch=batch, prior=prior, score=score, **same)
        for prior in scores
        for batch, score in zip((1, 4, 16), scores[prior], strict=True)
    ]
    drawn = _curve("batch", results[::-1])
    assert drawn.ticks == [(0, "1"), (50, "4"), (100, "16")]
    assert (drawn.levels[0], drawn.levels[-1]) == ((100, "0"), (0, "1"))
    assert drawn.points == [(0, 0), (50, 25), (100, 50)]
    assert drawn.band == [(0, 0), (50, 0), (100, 25), (100, 75), (50, 50), (0, 25)]
    assert drawn.others == {
        "no-prior": [(0, 50), (50, 75), (100, 100)],
        "prior-alone": [(0, 75), (50, 75), (100, 75)],
        "batch-average": [(50, 50), (100, 50)],
    }
