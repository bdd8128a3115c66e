"""Workbooks, folders and spellings, each against the clean table that it stands for."""

from datetime import date, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from hushfed import DataError, load_spec
from hushfed.data import files, readers
from hushfed.data.own_rows import load_own
from hushfed.data.unlabelled import read_inputs
from hushfed.data.writers import table_bytes

COLUMNS = {"client": "id", "target": "y", "task": "regression"}
UNSCALED = {"encoding": {"source": "public", "ranges": {"x": [-1, 1]}}}


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 1, 1, row)
    return path


def targets(dataset):
    return dataset.clients.y[dataset.clients.groups.rows()].tolist()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["(0.3)", "0.5-", "−2", "1,234.5", "(1,000)"], [-0.3, -0.5, -2, 1234.5, -1000]),
        (["(0,3)", "1.234,5-", "1 000", "2.000", "1.5E+3"], [-0.3, -1234.5, 1000, 2000, 1500]),
    ],
)
def test_numbers_as_accounts_have_them(load, cells, numbers):
    text = "id;x;y\n" + "".join(f"a;0;{cell}\n" for cell in cells)
    assert targets(load(text, **UNSCALED)) == numbers


@pytest.mark.parametrize(
    "spelling",
    ["%d %b %Y %H:%M", "%m/%d/%Y, %I:%M %p", "%FT%H:%MZ", "%F %T UTC", "%d/%m/%Y;%H.%M.%S"],
)
def test_times_in_one_column_or_two(load, spelling):
    times = [datetime(2024, 1, 31, 22) + timedelta(hours=hour) for hour in (3, 0, 2, 1, 5)]
    columns = ["day", "clock"] if ";" in spelling else "t"
    rows = "".join(f"a;0;{i};{when:{spelling}}\n" for i, when in enumerate(times))
    text = f"id;x;y;{';'.join(columns)}\n{rows}"
    assert targets(load(text, time=columns, window={"length": 3}, **UNSCALED)) == [3, 2]


def test_another_character_set_is_named(load, tmp_path):
    for charset in ("cp1252", "utf-16"):
        (path := tmp_path / "rows.csv").write_text("id,x,y\nKöln,1,2\n", charset)
        with pytest.raises(DataError, match=r"data\.charset"):
            load(path, **COLUMNS)
        assert load(path, **COLUMNS, charset=charset).names.tolist() == ["Köln"]


def test_amounts_with_a_unit_are_pointed_out(load):
    [note] = load("id,use,y\na,1 kWh,1\na,2.5 kWh,2\na,7 kWh,3").notes
    assert "remove the 'kWh'" in note


def test_a_mark_that_may_be_for_thousands_is_pointed_out(load):
    assert "'1.360' in 'x' counts as 1.36" in load("id,x,y\na,1.360,1\na,950,2\n").notes[0]
    assert "'1,360' in 'x' counts as 1.36" in load("id;x;y\na;1,360;0,5\na;950;2\n").notes[0]
    assert not load("id;x;w;y\na;1.360;1,360;0,5\na;950;1,5;2\n").notes


def test_a_workbook_keeps_every_digit_and_tells_numbers_from_text(load, tmp_path):
    values = [1.234, "1.234", "0,5", 1.5e-12, -0.1234567890123, 7]
    rows = [["Survey"], [], [" ID", "x", "Y"], *(["007", 0, y] for y in values), [7, 0, 1]]
    path = workbook(tmp_path / "rows.xlsx", notes=[["by us"], ["id"]], data=rows, blank=[])
    dataset = load(path, **COLUMNS, **UNSCALED)
    assert targets(dataset) == [1.234, 1234, 0.5, 1.5e-12, -0.1234567890123, 7, 1]
    assert dataset.names.tolist() == ["007", "7"]


def test_a_workbooks_dates_and_clocks_are_times(load, tmp_path):
    stamps = [
        (date(2024, 2, 2), time(0)),
        (date(2024, 2, 1), time(23)),
        (date(2024, 2, 2), time(1)),
    ]
    rows = [["id", "x", "y", "day", "clock"], *(["a", 0, i, *s] for i, s in enumerate(stamps))]
    options = {"time": ["day", "clock"], "window": {"length": 3, "step": 3600}}
    dataset = load(workbook(tmp_path / "rows.xlsx", data=rows), **COLUMNS, **UNSCALED, **options)
    assert targets(dataset) == [0]


def test_two_sheets_that_fit_need_a_choice(load, tmp_path):
    sheets = {name: [["id", "x", "y"], [name, 0, 1]] for name in ("Jan", "Feb")}
    path = workbook(tmp_path / "rows.xlsx", **sheets)
    with pytest.raises(DataError, match=r"'Jan' and 'Feb'.*data\.sheet"):
        load(path, **COLUMNS)
    with pytest.raises(DataError, match="Did you mean 'Feb'"):
        load(path, **COLUMNS, sheet="Febr")
    assert load(path, **COLUMNS, sheet="feb").names.tolist() == ["Feb"]


def test_what_is_past_a_limit_is_refused_unread(load, tmp_path, monkeypatch):
    with xlsxwriter.Workbook(path := tmp_path / "far.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "id"), sheet.write("ZZ100000", 1)
    with pytest.raises(DataError, match="limit for workbooks"):
        load(path, **COLUMNS)
    with pytest.raises(DataError, match="10,001 columns"):
        load("id,y" + ",x" * 9999)
    with pytest.raises(DataError, match="1,001 different values"):
        load("id,x,y\n" + "".join(f"a,v{i},1\n" for i in range(1001)))
    monkeypatch.setattr(readers, "MAX_TEXT_BYTES", 9)
    with pytest.raises(DataError, match="limit for text"):
        load("id,x,y\na,1,2\n")
    monkeypatch.setattr(files, "MAX_FILES", 1)
    with pytest.raises(DataError, match="2 files, over the limit"):
        load(tmp_path, **COLUMNS)


@pytest.fixture
def homes(tmp_path):
    (folder := tmp_path / "homes").mkdir()
    (folder / "10.csv").write_text('note,x,y\n,0,"1,234.5"\n\n,0,2\nTotal,,1236.5\n')
    (folder / "007.csv").write_text("Haus 7\nY;X;note\n1.234;0;\n0,5;0;\n")
    workbook(folder / "a.b.xlsx", data=[["x", "y"], [0, 0.25], [0, 3]])
    pl.DataFrame({"y": [1.125, 4], "x": 0}).write_parquet(folder / "=1+1.parquet")
    for name in ("README.md", ".hidden.csv", "~$a.b.xlsx"):
        (folder / name).write_text("no table")
    return folder


@pytest.mark.parametrize("client", [None, "home"])
def test_each_file_of_a_folder_is_a_client_with_its_own_spelling(load, homes, client):
    dataset = load(homes, client=client, target="y", features=["x"], **UNSCALED)
    assert dataset.names.tolist() == ["007", "10", "=1+1", "a.b"]
    assert targets(dataset) == [1234, 0.5, 1234.5, 2, 1.125, 4, 0.25, 3]
    assert "did not read 'README.md'" in dataset.notes[0]
    assert "10.csv, row 4: left out rows that sum up others" in dataset.notes[-1]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("z.csv", "x,y\n0,1\nbig,1\n", "z.csv: 'x' in row 2 is 'big'"),
        ("z.csv", "w,y\n0,1\n", "z.csv has no column 'X', and 007.csv has"),
        ("10.tsv", "x\ty\n0\t1\n", "both be the client '10'"),
        ("z.npz", "", "both tables and .npz"),
    ],
)
def test_the_file_at_fault_is_named(load, homes, name, text, words):
    (homes / name).write_text(text)
    with pytest.raises(DataError, match=words):
        load(homes, target="y", features=["x"], **UNSCALED)


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_a_client_holds_out_the_rows_that_it_does_in_a_simulated_folder(load, tmp_path, suffix):
    for name in "ab":
        pl.DataFrame({"x": 0, "y": (y := np.arange(20.0))}).write_parquet(
            tmp_path / f"{name}.parquet"
        )
        np.savez(tmp_path / f"{name}.npz", x=np.zeros((20, 1)), y=y)
    for file in tmp_path.iterdir():
        file.suffix == f".{suffix}" or file.unlink()
    options = {"holdout": 0.3, "holdout_by": "rows", "task": "regression"}
    options |= {"target": "y", **UNSCALED} if suffix == "parquet" else {}
    whole = load(tmp_path, **options)
    spec = load_spec({"data": options | {"path": tmp_path}})
    a, b = (targets(load_own(spec, tmp_path / f"{name}.{suffix}", name)) for name in "ab")
    assert targets(whole) == a + b
    assert a != b


def test_a_folders_client_column_may_span_its_files(load, tmp_path):
    for month in ("jan", "feb"):
        (tmp_path / f"{month}.csv").write_text("id,x,y\na,0,1\nb,0,2\n")
    assert targets(load(tmp_path, **COLUMNS, **UNSCALED)) == [1, 1, 2, 2]


def test_a_totals_row_gets_no_prediction(load, tmp_path):
    options = load("id,x,y\na,0,1\nb,4,2\n").options
    (path := tmp_path / "new.csv").write_text("id,x\na,1\nb,3\nTotal,4\n")
    inputs = read_inputs(path, load_spec({"data": options}))
    assert (inputs.client.to_list(), len(inputs.notes)) == (["a", "b"], 1)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_text_is_written_so_that_no_spreadsheet_runs_it(tmp_path, dtype):
    cells = pl.Series("@id", ["=1+1", " =A1", "-inf", "-5", "<script>"], dtype)
    lines = table_bytes(cells.to_frame(), tmp_path / "out.csv").decode().splitlines()
    assert lines == ["'@id", "'=1+1", "' =A1", "'-inf", "-5", "<script>"]
