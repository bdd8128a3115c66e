"""Check-in rounds on the population model: when units turn up, and that their rows have no say."""

import math

import numpy as np
import polars as pl
import pytest
from toys import Constant, blobs, send, senders

import hushfed
from hushfed.runs.round_log import read_round_log
from hushfed.simulation.population.arrivals import Arrivals
from hushfed.simulation.population.outlook import populated
from hushfed.simulation.setup import set_up

SPEC = {"seed": 0, "training": {"sampling": "check-in", "cohort": 5, "rounds": 6}}
PRIVATE = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 3.0, "aggregation.clip": 0.1}
AWAKE, SPEED = "population.devices.all.availability", "population.devices.all.examples_per_second"


def turnouts(settings, sizes=(1,) * 20):
    spec = hushfed.load_spec(SPEC, settings)
    _, clock = populated(set_up(spec, Constant(), senders([0.0] * len(sizes), sizes)))
    arrivals, now, found = Arrivals(clock), clock.start, []
    for number in range(1, spec.training.rounds + 1):
        found.append(arrivals.fill(number, now))
        now = clock.after(now, found[-1])
    return found


def seconds(found):
    return [turnout.modelled.seconds for turnout in found]


def trace(tmp_path, rows):
    (path := tmp_path / "trace.csv").write_text("\n".join(["client,hour,availability", *rows]))
    return {"population.trace": str(path)}


def simulate(settings, out=None, **more):
    data = hushfed.Federation.from_tensors(**blobs())
    return hushfed.simulate(hushfed.load_spec(SPEC, settings), data=data, out=out, **more)


@pytest.mark.parametrize(
    ("settings", "chance"),
    [
        ({AWAKE: 0.1}, 0.1),
        ({AWAKE: 1e-7}, 1e-7),  # A round takes years.
        (
            {
                "population.require": ["charging"],
                "population.min_battery": 0.75,
                "population.devices.all": {"charging": 0.2, "battery": [0.0, 1.0]},
            },
            0.05,
        ),
    ],
)
def test_a_round_takes_as_long_as_the_order_statistic_of_its_units_waits(settings, chance):
    found = turnouts(settings | {"training.rounds": 100})

    gaps = 60 / -math.log1p(-chance) / np.arange(20, 15, -1)
    assert np.mean(seconds(found)) == pytest.approx(gaps.sum(), abs=0.35 * np.linalg.norm(gaps))


def test_a_round_waits_through_the_night():
    assert seconds(turnouts({AWAKE: [0.0, 0.0, 1.0], "training.rounds": 2})) == [16 * 3600, 0]


def test_units_that_are_never_awake_together_fill_a_round_in_the_order_of_their_trace(tmp_path):
    rows = [f"{unit},{hour},{awake}" for unit in range(4) for hour, awake in
            ((5 * unit + 1, "yes"), (5 * unit + 1.01, "no"))]  # fmt: skip
    settings = trace(tmp_path, rows) | {"training.cohort": 3, "training.rounds": 2}
    first, second = turnouts(settings, [1] * 4)

    assert (first.completing.tolist(), second.completing.tolist()) == ([0, 1, 2], [0, 2, 3])
    assert seconds([first, second]) == [11 * 3600, (24 + 1 - 11) * 3600]


def test_a_place_that_lapses_goes_to_the_next_after_the_deadline():
    settings = {"population.deadline": 100.0, "population.devices.all.dropout_training": 0.5}
    found = turnouts(settings | {"training.rounds": 100})

    assert all(len(set(turnout.completing)) == len(turnout.completing) == 5 for turnout in found)
    lapsed = [turnout.modelled.losses["left_training"] for turnout in found]
    assert np.mean(lapsed) == pytest.approx(5, abs=1)
    assert all(
        100 * math.ceil(n / 5) <= s <= 100 * n for n, s in zip(lapsed, seconds(found), strict=True)
    )


def test_a_round_that_needs_every_unit_fills_although_some_drop_out():
    found = turnouts({"population.dropout": 0.5, "training.cohort": 20})

    assert all(turnout.completing.tolist() == list(range(20)) for turnout in found)


def test_no_units_rows_decide_who_gets_a_place_or_when():
    settings = PRIVATE | {
        AWAKE: [0.01, 0.002, 0.0, 0.005],
        SPEED: 0.1,
        "population.devices.all.dropout_upload": 0.2,
        "population.devices.all.upload_mbps": 1e-5,
        "population.deadline": 100.0,
        "training.min_examples": 2,
        "training.rounds": 20,
    }
    usual, other = turnouts(settings, [3] * 20), turnouts(settings, [1, 50, 8, 2] * 5)

    assert seconds(usual) == seconds(other)
    for one, two in zip(usual, other, strict=True):
        assert one.participating.tolist() == two.participating.tolist()
        assert one.completing.tolist() == two.completing.tolist()
        assert two.idle.tolist() == [unit for unit in two.completing if unit % 4 < 2]
        assert two.overran == sum(two.completing % 4 == 1)


def test_a_unit_with_too_few_rows_keeps_its_place_and_sends_zeros():
    settings = {"training.sampling": "check-in", "training.cohort": 4, "training.min_examples": 2}
    settings |= PRIVATE | {"privacy.noise_multiplier": 1e-3, "aggregation.clip": 2.0}
    result = send([1.0] * 4, settings, sizes=[2, 1, 2, 2])

    assert result.model.value.item() == pytest.approx(3 / 4, abs=0.01)
    assert (result.summary["cost"]["client_updates"], result.summary["population"]["included"]) == (
        4,
        3,
    )
    assert not any("not finite" in note for note in result.summary["notes"])


def test_under_local_trust_a_slow_units_zeros_carry_the_whole_noise():
    settings = {"training.sampling": "check-in", "training.cohort": 4, SPEED: 1.0}
    settings |= PRIVATE | {"privacy.trust": "local", "population.deadline": 2.0}
    result = send(np.zeros((4, 4000)), settings, sizes=[2, 3, 3, 3])

    assert any("In 3 places the training would not end" in n for n in result.summary["notes"])
    assert result.model.value.std().item() == pytest.approx(3.0 * 0.1 * math.sqrt(4) / 4, rel=0.05)


def test_a_unit_that_never_sleeps_gets_only_its_share_and_the_report_shows_it(tmp_path):
    settings = PRIVATE | trace(tmp_path, ["0,0,yes", "1,0,yes"]) | {AWAKE: 0.001}
    free = simulate(settings).summary["population"]["turns"]
    limited = simulate(settings | {"training.max_participations": 2}, tmp_path / "run")

    assert (free["most"], free["busiest_tenth"]) == (6, 12 / 30)
    turns = limited.summary["population"]["turns"]
    assert (turns["most"], turns["busiest_tenth"]) == (2, 4 / 30)
    page = (tmp_path / "run" / "report.html").read_text()
    assert "The busiest tenth" in page
    assert "who takes part and when is treated as public" in page


def test_epsilon_is_the_same_for_any_order_of_arrival():
    orders = ({}, {"seed": 1, AWAKE: 0.01}, {AWAKE: [0.0, 1.0], "population.dropout": 0.5})
    summaries = [simulate(PRIVATE | order | {"training.cohort": 2}).summary for order in orders]

    assert summaries[0]["privacy"] == summaries[1]["privacy"] == summaries[2]["privacy"]
    assert (
        summaries[0]["privacy"]["participations"] == 6 > summaries[0]["population"]["turns"]["most"]
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({AWAKE: 0.0}, "Round 1 can never fill.* 20 are never awake"),
        (
            {
                "population.devices": {
                    "on": {"share": 0.5},
                    "off": {"share": 0.5, "availability": 0.0},
                },
                "training.max_participations": 2,
            },
            "10 are never awake and eligible; .* have used all their turns",
        ),
        ({"population.dropout": 1.0}, "never answered"),
    ],
)
def test_rounds_that_cannot_fill_are_refused_before_anything_is_charged(tmp_path, settings, cause):
    with pytest.raises(hushfed.SpecError, match=cause):
        simulate(PRIVATE | settings, tmp_path / "run")

    assert not (tmp_path / "run").exists()


def test_the_plan_gives_a_rehearsals_times_and_a_limit_that_cuts_the_noise(tmp_path):
    settings = {AWAKE: [0.01, 0.001], "privacy": {"epsilon": 4.0, "delta": 1e-5}}
    settings |= {"aggregation.clip": 0.1, "training.rounds": 8}

    def plan(more):
        data = hushfed.Federation.from_tensors(**blobs())
        return hushfed.plan(hushfed.load_spec(SPEC, settings | more), data=data).summary

    planned, limited = plan({}), plan({"training.max_participations": 3})
    simulate(settings, tmp_path)

    last = read_round_log(tmp_path / "rounds.jsonl")[-1]
    hours = last["hour"] + last["round_seconds"] / 3600
    assert planned["turnout"]["clock"]["hours"] == pytest.approx(hours)
    assert any("max_participations = 3 would cut the noise" in note for note in planned["notes"])
    assert not any("max_participations" in note for note in limited["notes"])
    ratio = limited["privacy"]["noise_multiplier"] / planned["privacy"]["noise_multiplier"]
    assert ratio == pytest.approx(math.sqrt(3 / 8), rel=0.01)


def test_a_check_in_spec_is_searched_compared_and_audited(tmp_path):
    arrays = blobs()
    columns = {f"x{i}": column for i, column in enumerate(arrays["x"].T)}
    pl.DataFrame(columns | {"y": arrays["y"], "c": arrays["client"]}).write_csv(tmp_path / "d.csv")
    data = {"path": str(tmp_path / "d.csv"), "client": "c", "target": "y", "task": "classification"}
    settings = {"data": data | {"holdout": 0.2}, AWAKE: 0.1, "run.threads": 1}
    spec = hushfed.load_spec(SPEC, PRIVATE | settings | {"training.max_participations": 4})
    epsilon = hushfed.plan(spec).summary["privacy"]["epsilon"]

    searched = hushfed.sweep(spec, {"training.lr": [0.1]}, tmp_path / "search", folds=2)
    assert [fold["epsilon"] for fold in searched["rows"][0]["folds"]] == [epsilon] * 2
    hushfed.compare(spec, tmp_path / "compared", seeds=1)
    table = pl.read_csv(tmp_path / "compared" / "compare.csv")
    assert {"spec", "non-private", "iid"} < set(table[:, 0])
    canaries = hushfed.audit(spec, effort=0.05).summary["release"]["canaries"]
    assert canaries["lower_bound"] <= canaries["claimed"] == epsilon
