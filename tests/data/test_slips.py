"""One value, typed in two ways."""

import numpy as np
import polars as pl
import pytest

from hushfed import DataError, load_spec
from hushfed.data import labels
from hushfed.data.dataset import load_dataset
from hushfed.data.draft import draft_spec
from hushfed.data.own_rows import load_own
from hushfed.data.unlabelled import read_inputs

ROWS = np.arange(60)
CLINIC = pl.DataFrame(
    {
        "id": [f"{100 + row // 3}" for row in ROWS],
        "age": (30.5 + ROWS % 41).astype(str),
        "ward": ["Women's", "day-care", "A+", "A-"] * 15,
        "died": ["no", "yes", "no"] * 20,
    }
)
ROLES = {"client": "id", "target": "died"}
HOURS = np.arange(24 * 5)
METERS = pl.DataFrame(
    {"start": (np.datetime64("2024-01-11T00:00") + HOURS * 60).astype(str)}
    | {f"m{i}": np.random.default_rng(i).uniform(0, 2, len(HOURS)).round(3) for i in range(4)}
)
READINGS = {"time": "start", "target": "kWh"}


@pytest.fixture
def drafted(tmp_path):
    def call(table, roles=ROLES, settings=None, **writing):
        table.write_csv(file := tmp_path / "table.csv", **writing)
        horizon = 3 if "time" in roles else None
        return draft_spec(file, roles, {"data.holdout": 0} | (settings or {}), horizon=horizon)

    return call


def typed(column, row, cell, table=CLINIC):
    return table.with_columns(table[column].cast(pl.String).clone().scatter(row, cell))


def outcome(draft):
    dataset = load_dataset(draft.spec)
    return draft.spec.data.encoding, draft.spec.data.window, dataset.clients.fingerprint()


@pytest.mark.parametrize(
    "slip",
    [
        ("ward", 0, "Women\u2019s"),
        ("ward", 1, "day\u2013care."),
        ("ward", 2, "A+\u200b\x00"),
        ("died", 1, "yes."),
        ("age", 0, "\uff13\uff10\uff0e\uff15"),
    ],
)
def test_a_slip_gives_the_clean_result_in_training_and_prediction(drafted, slip):
    clean = outcome(draft := drafted(CLINIC))
    assert clean[0].categories == {"ward": ("A+", "A-", "day-care", "Women's")}

    assert outcome(drafted(typed(*slip))) == clean
    found, expected = (read_inputs(rows, draft.spec).x for rows in (typed(*slip), CLINIC))
    np.testing.assert_array_equal(found, expected)


def test_a_raised_digit_is_no_digit(load):
    with pytest.raises(DataError, match="'10²', not a number"):
        load("id,x,y\na,1,1\na,2,3\na,2,10²")


def test_labels_that_are_both_listed_stay_apart():
    assert labels.nearest(["St.", "st", "St\u200b", "Sta"], ["St.", "St"]) == [0, 1, 0, -1]


def test_a_run_of_format_1_goes_on_with_a_slip_as_another_label(tmp_path):
    (file := tmp_path / "rows.csv").write_text("id,x,y\na,red,no\na,red.,no.\na,blue,yes")
    spec = load_spec({"data": {"path": file, "client": "id", "target": "y"}})
    found = load_dataset(spec, format_1=True).encoding
    assert (found.categories["x"], found.classes) == (("blue", "red", "red."), ("no", "no.", "yes"))

    listed = {"categories": {"x": ["red", "blue"]}, "classes": found.classes}
    spec = load_spec(spec, {"data.encoding": listed, "data.task": "classification"})
    spec = load_spec(spec, {"data.features": ["x"]})
    for dataset in (load_dataset(spec, format_1=True), load_own(spec, file, "a", format_1=True)):
        assert dataset.clients.x.tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_run_of_format_1_goes_on_with_full_width_fractions_as_labels(tmp_path):
    sizes = ["\uff11\uff0e\uff15", "\uff12\uff0e\uff15"]
    (file := tmp_path / "rows.csv").write_text("id,x,y\na,{},no\na,{},yes".format(*sizes), "utf-8")
    data = {"path": file, "client": "id", "target": "y", "encoding": {"categories": {"x": sizes}}}
    assert load_dataset(load_spec({"data": data}), format_1=True).clients.x.tolist() == [
        [1, 0],
        [0, 1],
    ]


@pytest.mark.parametrize("cell", ["\uff1100", "100.0", "100.", "10\u200b0"])
def test_under_privacy_one_id_in_two_spellings_is_refused(drafted, cell):
    with pytest.raises(DataError, match="in 'id' look like one id"):
        drafted(typed("id", 0, cell))
    with pytest.raises(DataError, match="in 'id' look like one id"):
        at_sites = typed("id", 0, cell).with_columns(site=ROWS // 30)
        drafted(at_sites, ROLES | {"client": "site", "person": "id"})


def test_an_id_with_a_thousands_mark_is_the_same_id(drafted):
    with pytest.raises(DataError, match="'1100' and '1,100' in 'id' look like one id"):
        drafted(typed("id", 0, "1,100", CLINIC.with_columns(id="1" + pl.col("id"))))


def test_ids_in_full_width_digits_stay_as_written(drafted):
    wide = CLINIC.with_columns(pl.col("id").str.replace("1", "\uff11"))
    assert set(load_dataset(drafted(wide).spec).names) == set(wide["id"])


def test_a_row_of_units_costs_no_column(drafted):
    units = pl.DataFrame({"id": [None], "age": "years", "ward": None, "died": None})
    assert outcome(drafted(pl.concat([units, CLINIC], how="vertical_relaxed"))) == outcome(
        drafted(CLINIC)
    )


def test_a_header_alone_is_named(drafted):
    with pytest.raises(DataError, match="no rows under its header"):
        drafted(CLINIC.clear())


def test_a_spreadsheets_serial_numbers_are_dates(drafted):
    serial = METERS.with_columns(start=(45302 + HOURS / 24).round(10))  # From 11 January 2024.
    clean = outcome(drafted(METERS, READINGS))

    draft = drafted(serial, READINGS)
    assert outcome(draft) == clean
    [times] = read_inputs(draft.spec.data.path, draft.spec).times
    assert str(times[0]) == "2024-01-16 00:00:00"
    assert drafted(serial, READINGS, {"data.time_format": None}).spec.data.window.period == 1


def test_serial_numbers_under_a_dates_name_are_no_feature(drafted):
    days = 45_000 + ROWS * 7 % 23
    draft = drafted(CLINIC.with_columns(visit_date=days, salary=days))
    assert draft.spec.data.features == ("age", "salary", "ward")


def test_a_wide_export_with_decimal_commas_and_a_total_gives_the_clean_result(drafted):
    total = METERS.with_columns(Total=pl.sum_horizontal(pl.exclude("start")))
    clean = outcome(drafted(METERS, READINGS))

    draft = drafted(total, READINGS, separator=";", decimal_comma=True)
    assert outcome(draft) == clean
    assert any("left out 'Total'" in note for note in draft.notes)
    kept = drafted(total, READINGS, {"data.totals": "keep"})
    assert "Total" in load_dataset(kept.spec).names


def test_a_bad_cell_of_a_wide_export_is_named_by_its_meter_and_time(drafted):
    with pytest.raises(DataError, match="'m2' at 2024-01-11T05:00 is 'about 1'"):
        drafted(typed("m2", 5, "about 1", METERS), READINGS)
