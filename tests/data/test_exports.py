"""Files as clinics and utilities export them, and inputs past a limit."""

import platform
import re
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from numpy.lib import format as npy

import hushfed
from hushfed.data import readers, workbook
from hushfed.data.dataset import load_dataset
from hushfed.data.draft import draft_spec

ROWS = np.arange(60)
CLINIC = pl.DataFrame({"site": ROWS % 3, "age": 30 + ROWS % 41, "died": ROWS % 7 % 2})
ROLES = {"client": "site", "target": "died"}


def drafted(folder, table, roles=ROLES, settings=None, **writing):
    table.write_csv(file := folder / "table.csv", **writing)
    return draft_spec(file, roles, {"data.holdout": 0} | (settings or {}))


def column(draft, name):
    dataset = load_dataset(draft.spec)
    return dataset.clients.x[:, dataset.encoding.columns.index(name)]


def with_cells(first, rest):
    return CLINIC.with_columns(x=pl.Series([*first, *rest][: len(ROWS)]))


@pytest.mark.parametrize(
    ("first", "rest", "numbers"),
    [
        (["> 89", "<0.1", "≥5"], [str(n % 30) for n in ROWS], [89, 0.1, 5]),
        (["$8.95", "-$2", "$1,200.50"], [f"${n % 30}" for n in ROWS], [8.95, -2, 1200.5]),
        (["8,95 €", "3 €"], [f"{n % 30},5 €" for n in ROWS], [8.95, 3]),
        (["#NULL!", "#DIV/0!", "4"], [str(n % 30) for n in ROWS], [np.nan, np.nan, 4]),
    ],
)
def test_marks_among_numbers_cost_no_column(tmp_path, first, rest, numbers):
    found = column(drafted(tmp_path, with_cells(first, rest)), "x")

    assert found[: len(numbers)] == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        (["V57", "E11.9"], ["410", "427", "250.1"] * 20),
        (["K"], ["1", "2", "3"] * 20),
        ([], ["<30", ">30"] * 30),
    ],
)
def test_codes_and_lone_bounds_are_categories(tmp_path, first, rest):
    draft = drafted(tmp_path, with_cells(first, rest))

    assert len(draft.spec.data.encoding.categories["x"]) == len({*first, *rest})
    assert len(set(column(draft, "x"))) == len({*first, *rest})


@pytest.mark.parametrize("first", [["$5", "€5"], ["refused"]])
def test_two_currencies_or_a_word_are_never_read_as_amounts(tmp_path, first):
    draft = drafted(tmp_path, with_cells(first, [f"{n % 30}.5" for n in ROWS]))

    assert draft.spec.data.features == ("age",)


@pytest.mark.parametrize("table", [CLINIC, CLINIC.with_columns(sex=pl.lit("F"))])
def test_a_file_without_a_header_is_refused_until_its_columns_are_named(tmp_path, table):
    with pytest.raises(hushfed.DataError, match=r"seems to have no header.*data\.columns"):
        drafted(tmp_path, table, {"target": "0"}, include_header=False)

    named = drafted(tmp_path, table, ROLES, {"data.columns": table.columns}, include_header=False)
    assert column(named, "age").tolist() == table["age"].to_list()


def test_a_row_without_a_client_is_dropped_unless_most_are(tmp_path):
    def blank(rows):
        return CLINIC.with_columns(site=pl.when(~pl.Series(rows)).then("site"))

    draft = drafted(tmp_path, blank(ROWS == 5))
    assert len(column(draft, "age")) == 59
    assert "table.csv: dropped 1 row without a client." in draft.notes
    with pytest.raises(hushfed.DataError, match="is empty"):
        drafted(tmp_path, blank(ROWS > 2))


def test_a_column_for_each_meter_gives_the_rows_of_the_long_table(tmp_path):
    times = np.datetime64("2024-01-01T00:00") + np.arange(24 * 20) * 60
    meters = {f"m{i}": np.random.default_rng(i).random(len(times)).round(3) for i in range(3)}
    wide = pl.DataFrame({"start": times.astype(str), **meters})
    long = wide.unpivot(index="start", variable_name="meter", value_name="kWh")
    roles = {"time": "start", "target": "kWh"}

    first = load_dataset(drafted(tmp_path, wide, roles).spec)
    second = load_dataset(drafted(tmp_path, long, roles | {"client": "meter"}).spec)

    assert first.names.tolist() == ["m0", "m1", "m2"]
    assert first.clients.fingerprint() == second.clients.fingerprint()


@pytest.mark.parametrize("kind", ["dta", "sav", "xpt"])
def test_stata_spss_and_sas_files_are_read_with_their_labels(tmp_path, kind):
    table, file = CLINIC.with_columns(sex=ROWS % 2 + 1).cast(pl.Float64), tmp_path / f"table.{kind}"
    if kind == "xpt":
        pyreadstat.write_xport(table, file)
    else:
        write = getattr(pyreadstat, f"write_{kind}")
        write(table, file, variable_value_labels={"sex": {1: "male", 2: "female"}})

    draft = draft_spec(file, ROLES, {"data.holdout": 0})

    assert column(draft, "age").tolist() == CLINIC["age"].to_list()
    assert draft.spec.data.encoding.categories == (
        {} if kind == "xpt" else {"sex": ("female", "male")}
    )
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(hushfed.DataError, match="export it as CSV"):
        draft_spec(file, ROLES, {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("100,NEM12,2024,A,B\n200,X,E1\n300,20240101,0.1,0.2,0.3,0.4,0.5\n", "NEM12"),
        ("site,age,died\n" + "1,2,0\n" * 60 + "1,2,0,4,5,6\n", "not one table"),
        ('[\n  {"site": 1, "age": 2, "died": 0}\n]', "is JSON"),
        ("site,died" + ",x" * 3000 + "\n1,0" * 4000, "short rows that lack over 10,000,000"),
    ],
    ids=["NEM12", "ragged", "JSON", "short rows"],
)
def test_a_layout_that_is_not_read_is_named(tmp_path, text, cause):
    (file := tmp_path / "table.csv").write_text(text)

    with pytest.raises(hushfed.DataError, match=cause):
        draft_spec(file, ROLES, {})


def test_a_workbook_that_repeats_a_long_text_is_refused_unread(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(file := tmp_path / "long.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["site", *["x" * 30_000] * 10_000])
    monkeypatch.setattr(workbook.fastexcel, "read_excel", None)

    with pytest.raises(hushfed.DataError, match="256 MiB of text"):
        draft_spec(file, ROLES, {})


@pytest.mark.parametrize("stated", [b"", b'<dimension ref="A1"/>'])
def test_a_far_cell_is_found_where_a_sheet_does_not_state_its_size(tmp_path, monkeypatch, stated):
    with xlsxwriter.Workbook(tmp_path / "whole.xlsx") as book:
        book.add_worksheet().write(10_000, 10_000, 1)
    with (
        zipfile.ZipFile(tmp_path / "whole.xlsx") as whole,
        zipfile.ZipFile(file := tmp_path / "streamed.xlsx", "w") as streamed,
    ):
        for name in whole.namelist():
            streamed.writestr(name, re.sub(rb"<dimension.*?>", stated, whole.read(name)))
    monkeypatch.setattr(workbook.fastexcel, "read_excel", None)

    with pytest.raises(hushfed.DataError, match="50,000,000 cells"):
        draft_spec(file, ROLES, {})


def test_long_texts_are_refused_where_they_would_be_unpacked(tmp_path, monkeypatch):
    table = CLINIC.with_columns(letter=pl.lit("x" * 500))
    table.write_parquet(parquet := tmp_path / "table.parquet")
    pyreadstat.write_sav(table, str(spss := tmp_path / "table.sav"))
    monkeypatch.setattr(readers, "MAX_STORED_TEXT", 500 * len(table) - 1)

    for file in (parquet, spss):
        with pytest.raises(hushfed.DataError, match="'letter' holds long texts"):
            draft_spec(file, ROLES, {})
    assert draft_spec(parquet, ROLES, {"data.features": ["age"]}).spec.data.features == ("age",)


def test_an_archive_of_too_many_rows_is_refused_by_its_header(tmp_path):
    with (
        zipfile.ZipFile(file := tmp_path / "many.npz", "w") as archive,
        archive.open("y.npy", "w") as y,
    ):
        npy.write_array_header_1_0(
            y, {"descr": "|u1", "fortran_order": False, "shape": (4 * 10**8,)}
        )

    with pytest.raises(hushfed.DataError, match="400,000,000 rows, over the limit"):
        draft_spec(file, {}, {})


@pytest.mark.parametrize(
    "text",
    ["a." * 30_000 + "a = 1", "[" + "a." * 99 + "a]", "a = " + "[" * 1000 + "]" * 1000],
    ids=["dotted key", "table", "lists"],
)
def test_a_spec_that_is_nested_too_deep_gets_a_message(tmp_path, text):
    (file := tmp_path / "spec.toml").write_text(text)

    with pytest.raises(hushfed.SpecError, match="nested more than 32 deep"):
        hushfed.load_spec(file)


def test_an_invitation_that_is_nested_too_deep_gets_a_message(cli, tmp_path):
    (file := tmp_path / "a.invite").write_text('{"a":' * 100_000 + "1" + "}" * 100_000)

    done = cli("join", file, "--data", file, "--yes")

    assert (done.status, "Traceback" in done.err) == (2, False)


@pytest.mark.parametrize("setting", ["model.hidden=[20000, 20000]", "training.local_epochs=99999"])
def test_an_oversized_job_is_refused_before_torch_is_imported(tmp_path, setting):
    (file := tmp_path / "spec.toml").write_text("")
    program = "import sys; sys.modules['torch'] = None; from hushfed.cli import main; main()"
    command = [sys.executable, "-c", program, "plan", file, "--set", setting]

    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, "over the limit" in done.stderr) == (2, True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_under_a_cap_on_address_space_a_thread_reserves_no_heap():
    program = """
import os, resource, threading
from hushfed.cli.memory import spare_address_space
size = lambda: int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
spare_address_space()
threading.stack_size(2**20)
before, thread = size(), threading.Thread(target=bytearray, args=[10_000])
thread.start(), thread.join()
print(size() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 2**24


def test_memory_that_runs_out_is_named_without_a_traceback(cli, tmp_path):
    CLINIC.write_csv(tmp_path / "table.csv")
    (tmp_path / "huge.py").write_text(
        "import torch\n"
        "class Huge(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + (torch.empty(2**60) if self.training else 0)\n"
        "def build():\n"
        "    return Huge(1, 2)\n"
    )
    (file := tmp_path / "spec.toml").write_text(
        'model.factory = "huge.py:build"\n'
        'data = { path = "table.csv", client = "site", target = "died" }'
    )

    done = cli("plan", file)

    assert (done.status, done.err[:33]) == (1, "Error: There is not enough memory")


def test_a_reader_that_leaves_early_is_no_fault():
    command = [sys.executable, "-m", "hushfed", "schema"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
