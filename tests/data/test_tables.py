import math

import polars as pl
import pytest

from hushfed import DataError, InputError

PLAIN = "id,size,colour,y\nb,0,red,10\na,2.5,blue,20\nb,10,,30\na,,red,50\n"
# size on -1..1, size is missing, blue, red; y on -1..1.
EXPECTED = [
    ([[-0.5, 0, 1, 0], [0, 1, 0, 1]], [-0.5, 1]),
    ([[-1, 0, 0, 1], [1, 0, 0, 0]], [-1, 0]),
]
SPELLINGS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "german": PLAIN.replace(",", ";").replace("2.5", "2,5"),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "title": "Survey, 2024\n\n" + PLAIN,
    "empty rows": PLAIN + ",,,\n\n",
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "padded": PLAIN.replace(",", ", "),
    "letter case": PLAIN.replace("id,size", "ID, Size").replace("a,,red", "a,,RED"),
    "signed nan": PLAIN.replace("a,,", "a,-nan,"),
    "totals": PLAIN + "Total,12.5,,110\nAverage:,4.17,,27.5\n",
    "subtotals": "id,size,colour,y\nb,0,red,10\nb,10,,30\nb Total,10,,40\na,2.5,blue,20\n"
    "a,,red,50\na Total,2.5,,70\nGrand Total,12.5,,110\n",
    "header twice": PLAIN.replace("b,10", "id,size,colour,y\nb,10"),
    "wrapped header": PLAIN.replace("size", '"size\nin m"'),
    "marks": PLAIN.replace("a,,", "a,NaN,").replace("10,,", "10,N/A,"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_is_encoded_as_worked_out_by_hand(load, by_client, spelling):
    assert by_client(load(SPELLINGS[spelling])) == EXPECTED


@pytest.mark.parametrize("gap", [None, math.nan])
def test_parquet_equals_the_text(load, by_client, tmp_path, gap):
    frame = pl.read_csv(PLAIN.encode()).with_columns(
        pl.col("colour").cast(pl.Categorical), size=pl.Series([0, 2.5, 10, gap], dtype=pl.Float32)
    )
    frame.write_parquet(path := tmp_path / "rows [1].parquet")
    assert by_client(load(path, client="id", target="y", task="regression")) == EXPECTED


def test_ids_stay_as_written(load):
    dataset = load("id,x,y\n007,1,1\n7,2,2\nNA,3,3\n7,4,4\n")
    assert dataset.clients.sizes.tolist() == [1, 2, 1]
    assert "'007' and '7' count as two clients" in dataset.notes[0]


def test_a_totals_row_that_does_not_add_up_is_pointed_out(load):
    dataset = load(PLAIN + "Total,3,,110\n")
    assert dataset.names.tolist() == ["a", "b", "Total"]
    assert "rows.csv, row 5 begins with 'Total'" in dataset.notes[0]


def test_one_label_in_two_unicode_forms(load):
    dataset = load("id,town,y\na,Z\u00fcrich,1\na,Zu\u0308rich,2\na,Bern,3\n")
    assert len(dataset.encoding.categories["town"]) == 2


def test_rows_without_a_target_are_dropped_and_counted(load, by_client):
    dataset = load("id,x,y\na,0,1\nb,100,\na,1,-200\na,2,3\n", missing=[-200])
    assert by_client(dataset) == [([[-1], [1]], [-1, 1])]
    assert dataset.notes == ("rows.csv: dropped 2 rows without a target.",)


def test_a_public_encoding_is_obeyed_and_misfits_are_counted(load, by_client):
    encoding = {"source": "public", "ranges": {"size": [0, 5]}, "categories": {"colour": ["red"]}}
    dataset = load(PLAIN, encoding=encoding)
    assert by_client(dataset) == [([[0, 0], [0, 1]], [20, 50]), ([[-1, 1], [1, 0]], [10, 30])]
    assert [note.split("(")[1] for note in dataset.notes] == [
        "1 in 'size').",
        "1 in 'size').",
        "1 in 'colour').",
    ]


def test_many_misfit_columns_make_one_note(load):
    names = [f"x{i}" for i in range(8)]
    text = f"id,y,{','.join(names)}\na,1{',9' * 8}\n"
    [note] = load(text, encoding={"ranges": dict.fromkeys(names, (0, 1))}).notes
    assert "and some in 3 more" in note


def test_classes_follow_the_stated_order(load, by_client):
    text, classes = "id,x,y\na,1,No\na,1,yes\na,1,no\n", {"classes": ["yes", "no"]}
    assert by_client(load(text, task="classification", encoding=classes))[0][1] == [1, 0, 1]


def test_the_test_file_takes_the_training_encoding(load, tmp_path):
    (path := tmp_path / "test.csv").write_text("y,colour,size\n90,green,5\n")
    test = load(PLAIN, test_path=path).test
    assert (test.x.tolist(), test.y.tolist(), test.client) == ([[0, 0, 0, 0]], [3], None)


def test_dates_and_empty_columns_are_no_default_features(load):
    dataset = load("id,day,blank,x,y\na,2024-01-02,,1,1\na,2024-01-03,,2,2\n")
    assert dataset.options.features == ("x",)
    assert len(dataset.notes) == 2


CLASSES = {"task": "classification"}


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", {}, "is empty"),
        ("id,x,y\n", {}, "no rows"),
        ("id,y\na,1\n", {}, "no feature columns"),
        ("id,x,x,y\na,1,2,3\n", {}, "2 columns named 'x'"),
        ("id,x,y\na,1,2,3\n", {}, "row 1 has more fields"),
        ("id,x,y\na,1,2\n,1,2\n,1,2\n", {}, "'id' in row 2 is empty"),
        ("id,x,y\na,1,2\na,2,2\na,3 kg,2\n", {}, "'x' in row 3 is '3 kg', not a number"),
        ('id,x,y\na,"1,234",2\n', {}, "data.decimal"),
        ("id,x,y\na,1,2\na,1,inf\n", CLASSES, "'y' in row 2 is infinite"),
        ("id,x,y\na,1,2\na,1,3\n", {"task": None}, "classes or amounts"),
        ("id,x,y\na,1,2\n", CLASSES, "two or more"),
        ("id,x,y\na,1,2024-01-02\n", CLASSES, "neither numbers nor labels"),
        (PLAIN, {"features": ["size", "Y"]}, "is also a feature"),
        (PLAIN, {"segment": "color"}, "Did you mean 'colour'"),
        (PLAIN, {"encoding": {"source": "public"}}, "no entry for the feature 'size'"),
        (PLAIN, {"encoding": {"ranges": {"size": [5, 1]}}}, r"lowest, highest"),
        (PLAIN, {"encoding": {"target_range": [5, 1]}}, r"lowest, highest"),
        (PLAIN, {"encoding": {"ranges": {"sise": [1, 5]}}}, "Did you mean 'size'"),
        (PLAIN, {"encoding": {"categories": {"colour": ["red", "Red"]}}}, "twice"),
        (PLAIN, {"encoding": {"ranges": {"size": [0, 1]}, "categories": {"size": [1]}}}, "both"),
        (PLAIN, {**CLASSES, "encoding": {"classes": [10, 20, 30]}}, "50.* not among"),
        (PLAIN, {"name": "rows.json"}, "save it as .csv"),
        (PLAIN, {"name": "rows.xlsx"}, "save it again as .xlsx"),
        (PLAIN, {"name": "rows.parquet"}, "Cannot read"),
    ],
)
def test_a_bad_table_is_refused_by_name(load, text, options, words):
    with pytest.raises(InputError, match=words):
        load(text, **options)


def test_damage_inside_a_parquet_file_is_a_data_error(load, tmp_path):
    pl.DataFrame({"id": range(999), "x": range(999), "y": 0.5}).write_parquet(
        path := tmp_path / "rows.parquet"
    )
    content = bytearray(path.read_bytes())
    content[4:400] = bytes(396)
    path.write_bytes(content)
    with pytest.raises(DataError, match="Check that it is whole"):
        load(path, client="id", target="y")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,x,z\na,1,0.5\n", ["has no column 'y'", "The columns are"]),
        ("id,x,y\na,1,0.5\nb,-inf,1\n", ["'x' in row 2 is infinite", "leave it empty"]),
    ],
)
def test_bad_data_exits_2_and_makes_no_folder(cli, tmp_path, text, words):
    (tmp_path / "rows.csv").write_text(text)
    (spec := tmp_path / "spec.toml").write_text('[data]\npath="rows.csv"\nclient="id"\ntarget="y"')
    outcome = cli("simulate", spec, "--out", tmp_path / "run")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert all(word in outcome.err for word in words)
    assert not (tmp_path / "run").exists()
