"""The private quality and the statistics, on the terminal and in both reports."""

import json

import numpy as np
import pytest
from report.reading import open_items, part, source, text
from visits import spec_for, visits

import hushfed
from hushfed.cli.lines import summary_lines
from hushfed.report.estimates import doubt, in_words
from hushfed.report.released import histogram_of
from hushfed.runs.folder import RunFolder
from hushfed.runs.summary import read_summary

MARKUP = "<script>{{ 7 * 7 }}</script>"


def published(folder, table, target, settings=None):
    """The lines that `simulate` prints. The run and its copy are in `folder`."""
    spec = spec_for(
        folder, table, target, {"seed": None, "privacy.epsilon": 4.0} | (settings or {})
    )
    hushfed.simulate(spec, out=folder / "run")
    hushfed.publish(folder / "run", out=folder / "copy")
    run = RunFolder(folder / "run")
    return "\n".join(summary_lines(read_summary(run.summary), run))


def estimate(value, low, high):
    return {"value": value, "low": low, "high": high}


def first_screen(folder):
    return text(source(folder).split("<body")[1].split("<main>")[0])


@pytest.mark.parametrize(("target", "measure"), [("stay", "auc"), ("cost", "r2")])
def test_the_published_headline_is_the_private_quality_and_nothing_exact(tmp_path, target, measure):
    printed = published(tmp_path, visits(), target)
    quality = json.loads((tmp_path / "copy" / "published.json").read_text())["private_quality"]
    value, interval = in_words(quality[measure]).removesuffix(")").split(" (")
    screen = first_screen(tmp_path / "copy")
    assert "How good it is covered by ε" in screen
    assert value in screen and interval in screen and "A constant guess has" in screen
    assert "Boosted trees" in screen and "does not beat" not in screen
    for folder in ("run", "copy"):
        table = part(tmp_path / folder, "private-figures")
        assert f"{value} {interval}" in table and "a constant guess" in table
    assert f"{value} ({interval})" in printed and "covered by ε" in printed
    assert "outside the guarantee" not in part(tmp_path / "copy", "private-quality")
    assert "audit" not in open_items(tmp_path / "run")


def test_statistics_are_drawn_and_their_names_stay_text(tmp_path):
    table = visits().rename({"blood": MARKUP})
    settings = {
        "data.features": ["year", MARKUP, "ward"],
        "data.encoding.numeric": ["year", MARKUP],
        "data.segment": "site",
        "data.encoding.segments": [0, 1, 2, 3],
    }
    printed = published(tmp_path, table, None, settings)
    found = json.loads((tmp_path / "copy" / "statistics.json").read_text())
    mean, share = found["columns"]["year"]["mean"], found["columns"]["ward"]["shares"]["a"]
    assert f"year: mean {in_words(mean)}" in printed and f"a {in_words(share, True)}" in printed
    assert "model" not in printed.replace("released models", "")
    for folder in (tmp_path / "run", tmp_path / "copy"):
        assert "<script>" not in source(folder) and MARKUP in part(folder, "statistics")
        assert source(folder).count('aria-label="A histogram of') == 2
        assert in_words(mean).split(" (")[0] in part(folder, "column-1")
        by_site = found["segments"]["2"]["columns"]["year"]["mean"]
        assert in_words(by_site).split(" (")[0] in part(folder, "column-1-segments")
        assert "model" not in first_screen(folder)
    assert not {"audit", "reference", "clipping"} & set(open_items(tmp_path / "run"))


@pytest.mark.parametrize(
    ("figures", "percent", "written"),
    [
        ((1999.52, 1998.4, 2000.6), False, "1999.5 (1998.4 to 2000.6)"),
        ((2000, 1999, 2000), False, "2000 (1999 to 2000)"),
        ((46123.4, 45012.3, 48111.1), False, "46,100 (45,000 to 48,100)"),
        ((0.0039971, 0.0039862, 0.0040123), False, "0.003997 (0.003986 to 0.004012)"),
        ((0.6071, 0.6052, 0.6089), True, "60.7% (60.5% to 60.9%)"),
        ((0.5, 0.5, 0.5), False, "0.500"),
        ((0, 0, 0), False, "0"),
    ],
)
def test_an_estimate_has_the_digits_that_its_interval_leaves(figures, percent, written):
    assert in_words(estimate(*figures), percent) == written


@pytest.mark.parametrize(
    ("r2", "said"),
    [
        ((0.3, 0.1, 0.5), None),
        ((0.1, -0.1, 0.3), "The noise leaves it open whether the model beats a constant guess."),
        ((-0.1, -0.3, 0.1), "The model does not beat a constant guess."),
    ],
)
def test_a_model_beats_the_constant_only_beyond_the_noise(r2, said):
    assert doubt({"r2": estimate(*r2)}) == said


def test_a_clear_auc_counts_where_the_noise_drowns_the_log_loss():
    def said(*gain):
        return doubt({"auc": estimate(0.78, 0.73, 0.84), "log_loss_gain": estimate(*gain)})

    assert said(-0.01, -0.14, 0.12).startswith("The model beats a constant guess by AUC.")
    assert said(-0.2, -0.3, -0.1) == "By log loss, the model does not beat a constant guess."


@pytest.mark.parametrize(
    ("edges", "shares", "first_bin", "last_bin"),
    [
        ([0, 10, 32], [0.5, 0.5], 0.05, 0.5 / 22),
        ([-1e-30, 1e-30, 32], [0.68, 0.32], 0.69, 0.01),
        ([1e9, 1e9 + 1, 1e9 + 2], [0.25, 0.75], 0.25, 0.75),
    ],
    ids=["uneven bins", "many zeros", "whole numbers far from zero"],
)
def test_a_histogram_is_drawn_in_bins_of_one_width(edges, shares, first_bin, last_bin):
    curve = histogram_of({"edges": edges, "shares": [estimate(s, s, s) for s in shares]})
    top = float(curve.levels[-1][1].removesuffix("%")) / 100
    drawn = top * (1 - np.array(curve.points)[::2, 1] / 100)
    assert (drawn[0], drawn[-1], drawn.sum()) == pytest.approx((first_bin, last_bin, 1), abs=2e-3)
