"""Private statistics against polars on the pooled table."""

import json

import polars as pl
import pytest
from visits import spec_for, visits

import hushfed

TABLE = visits(5000)


def described(folder, settings, table=TABLE):
    hushfed.simulate(spec_for(folder, table, None, settings), out=folder / "run")
    assert hushfed.verify(folder / "run").ok
    return json.loads((folder / "run" / "statistics.json").read_text())


def covers(estimate, truth):
    """With twice the margin, so that some dozens of 95% intervals all hold."""
    low, value, high = estimate["low"], estimate["value"], estimate["high"]
    return 2 * low - value <= truth <= 2 * high - value


@pytest.mark.parametrize("settings", [{}, {"privacy": None}], ids=str)
def test_a_year_an_income_and_a_blood_value_need_no_range(tmp_path, settings):
    columns = described(tmp_path, settings)["columns"]

    for name in ("year", "income", "blood"):
        found, values = columns[name], TABLE[name]
        assert abs(found["mean"]["value"] - values.mean()) < 0.08 * values.std()
        assert covers(found["mean"], values.mean())
        assert covers(found["deviation"], values.std(ddof=0))
        assert covers(found["missing"], values.null_count() / len(values))
        for level, estimate in found["quantiles"].items():
            assert covers(estimate, values.quantile(float(level)))
    for ward, estimate in columns["ward"]["shares"].items():
        assert covers(estimate, (TABLE["ward"] == ward).mean())


def test_each_unit_counts_once_and_segments_get_their_own_figures(tmp_path):
    table = TABLE.with_columns(region=pl.when(pl.col("year") < 2000).then(1).otherwise(2))
    repeated = pl.concat([table, *[table.filter(region=1)] * 2])
    settings = {"data.segment": "region", "data.encoding.segments": [1, 2]}

    found = described(tmp_path, settings, repeated)

    assert found["columns"]["year"]["mean"]["value"] == pytest.approx(table["year"].mean(), abs=1)
    late = found["segments"]["2"]["columns"]["year"]["mean"]["value"]
    assert late == pytest.approx(table.filter(region=2)["year"].mean(), abs=1)


def test_the_published_copy_has_them_and_a_change_is_found(cli, tmp_path):
    found = described(tmp_path, {"seed": None})
    assert cli("publish", tmp_path / "run", "--out", tmp_path / "copy").status == 0
    file = tmp_path / "copy" / "statistics.json"
    assert json.loads(file.read_text()) == found

    file.write_text(file.read_text().replace("0.", "1.", 1))

    assert "statistics.json" in hushfed.verify(tmp_path / "copy").problems[0]
