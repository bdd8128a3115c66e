"""Under [privacy], how a cell is read follows from the spec and from its own unit's rows."""

import tomllib

import numpy as np
import polars as pl
import pytest

from hushfed import DataError, Federation, load_spec
from hushfed.data.dataset import load_dataset
from hushfed.data.folds import load_folds
from hushfed.data.own_rows import load_own

PRIVACY = {"noise_multiplier": 1.0, "delta": 1e-5}
WIDE = {"source": "public", "ranges": {"x": [-1e4, 1e4]}}


@pytest.fixture
def spec_of(tmp_path):
    def call(text, unit="client", **options):
        (path := tmp_path / "rows.csv").write_text(text)
        data = {"path": path, "client": "id", "target": "y", "task": "regression", "encoding": WIDE}
        data = {key: value for key, value in (data | options).items() if value is not None}
        return load_spec({"data": data, "privacy": PRIVACY | {"unit": unit}})

    return call


@pytest.fixture
def targets(spec_of, by_client):
    def call(*arguments, **options):
        return [y for _, y in by_client(load_dataset(spec_of(*arguments, **options)))]

    return call


def test_a_decimal_comma_reaches_no_other_unit(targets):
    text = 'id,x,y\na,1,8.174\nb,1,"2,5"\nb,1,8.174\n'
    assert targets(text) == [[8.174], [2.5, 8174]]
    assert targets(text, "example") == [[8.174], [2.5, 8.174]]
    assert targets(text, decimal=",") == [[8174], [2.5, 8174]]


def test_a_real_client_reads_its_rows_as_the_simulation_does(spec_of, by_client, tmp_path):
    spec = spec_of('id,x,y\na,1,8.174\nb,1,"2,5"\n')
    assert by_client(load_own(spec, tmp_path / "rows.csv", "a"))[0][1] == [8.174]


@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("row", ["b.,1,5", "b,oops,5", "b,inf,5", 'b,1,"1,234"', "Total,9,9"])
def test_a_fault_in_anothers_rows_does_not_silence_a_real_client(
    spec_of, by_client, tmp_path, row, form
):
    spec = spec_of(f"id,x,y\nb,1,4\na,1,2\n{row}\na,1,3\n")
    frame = pl.read_csv(tmp_path / "rows.csv", infer_schema=False)
    frame.write_parquet(tmp_path / "rows.parquet")
    data = Federation.from_frame(frame) if form == "frame" else tmp_path / f"rows.{form}"
    own = load_own(spec, data, "a")
    assert [y for _, y in by_client(own)] == [[2, 3]]
    assert "Only the 2 of 'a' are used" in own.notes[-1]


def test_a_real_client_without_targets_does_not_train_on_anothers_rows(spec_of, tmp_path):
    with pytest.raises(DataError, match="no rows with a target"):
        load_own(spec_of("id,x,y\na,1,\nb,1,4\n"), tmp_path / "rows.csv", "a")


def test_a_cell_that_its_own_unit_leaves_in_doubt_is_refused(targets):
    with pytest.raises(DataError, match=r"'1,234' could have.*no other unit.*data\.decimal"):
        targets("id;x;y\na;1;1,234\nb;1;2,5\n")


def test_each_client_has_its_own_spelling_of_times(targets):
    text = "id,t,x,y\na,13/01/24,1,1\na,01/02/24,1,2\nb,02/01/24,1,4\nb,01/13/24,1,3\n"
    text += "c,9,1,6\nc,5,1,5\n"
    assert targets(text, time="t", holdout=0.5, holdout_by="time") == [[1], [3], [5]]


def test_another_clients_dates_do_not_settle_the_order_of_day_and_month(targets):
    text = (
        "id,t,x,y\na,13/01/2024,1,1\na,14/01/2024,1,2\nb,01/02/2024 08:00,1,4\nb,02/01/2024,1,3\n"
    )
    by_time = {"time": "t", "holdout": 0.5, "holdout_by": "time"}
    with pytest.raises(DataError, match=r"no other unit.*data\.time_format"):
        targets(text, **by_time)
    assert targets(text, **by_time, time_format="%d/%m/%Y") == [[1], [3]]


def test_a_total_is_checked_against_its_own_units_rows(targets):
    text = "note,id,x,y\nn,a,1,1\nn,a,2,2\nTotal,a,3,3\nn,b,1,1\nTotal,b,4,4\n"
    assert targets(text) == [[1, 2], [1, 4]]  # The last row is the sum of all that are not totals.
    assert targets(text, totals="drop") == [[1, 2], [1]]
    assert targets(text, totals="keep") == [[1, 2, 3], [1, 4]]
    with pytest.raises(DataError, match=r"row 3.*data\.totals"):
        targets(text, "example")


@pytest.mark.parametrize("name", ["Total", "a Total"])
def test_a_total_of_other_units_needs_the_spec(targets, name):
    text = f"id,x,y\na,1,1\nb,2,2\n{name},3,3\n"
    with pytest.raises(DataError, match=r"row 3.*data\.totals"):
        targets(text)
    assert targets(text, totals="drop") == [[1], [2]]


def test_a_row_of_data_never_takes_the_headers_place(targets):
    with pytest.raises(DataError, match="not a number"):
        targets(",id,x,y\n0,a,1,1\n1,id,y,x\n2,b,1,2\n", features=["x"])


def test_a_public_encoding_gives_the_features_and_the_task(spec_of):
    encoding = WIDE | {"target_range": [0, 1]}
    dataset = load_dataset(spec_of("id,z,x,y\na,5,1,1\nb,,2,0\n", task=None, encoding=encoding))
    assert (dataset.options.task, dataset.options.features) == ("regression", ("x",))
    assert "left out 'z'" in dataset.notes[0]


def test_one_files_floats_do_not_turn_the_others_integers_into_amounts(tmp_path):
    np.savez(tmp_path / "a.npz", x=[[1]], y=[0])
    np.savez(tmp_path / "b.npz", x=[[1.5]], y=[1])
    with pytest.raises(DataError, match="types"):
        load_dataset(load_spec({"data": {"path": tmp_path}, "privacy": PRIVACY}))


def test_a_units_fold_does_not_depend_on_the_others(spec_of):
    def folds(first):
        found = load_folds(spec_of("id,x,y\n" + "".join(f"{i},1,1\n" for i in range(first, 40))), 3)
        return found.fold_of.tolist()

    assert folds(0)[1:] == folds(1)


def test_scores_on_the_clients_use_all_their_held_out_rows(monkeypatch):
    monkeypatch.setattr("hushfed.data.holdout.MAX_TEST_ROWS", 5)
    data = Federation.from_tensors(np.zeros((40, 1)), np.zeros(40), np.arange(40) // 4)
    spec = {"data": {"holdout": 0.5, "holdout_by": "rows"}, "privacy": PRIVACY, "evaluation": {}}
    assert load_dataset(load_spec(spec), data).own_test.sizes.tolist() == [2] * 10


def test_init_writes_what_the_whole_table_shows(cli, tmp_path, by_client):
    rows = "a;13.01.2024;1,5;1\na;14.01.2024;2;2\nb;01.02.2024;1.000;4\nb;02.01.2024;3;3\n"
    (tmp_path / "rows.csv").write_text(f"id;t;x;y\n{rows}Summe;;1.006,5;10\n")
    keys = ("time=t", "holdout_by=time", "holdout=0.5", "task=regression")
    flags = ["--client=id", "--target=y", *(f"--set=data.{key}" for key in keys)]
    assert cli("init", tmp_path / "rows.csv", *flags, "--out", tmp_path / "spec.toml").status == 0
    data = tomllib.loads((tmp_path / "spec.toml").read_text())["data"]
    assert (data["decimal"], data["totals"], data["time_format"]) == (",", "drop", "%d.%m.%Y")
    plain, private = (
        load_spec(tmp_path / "spec.toml", more) for more in ({}, {"privacy": PRIVACY})
    )
    assert by_client(load_dataset(private)) == by_client(load_dataset(plain))
