"""What a private draft holds, and what it must not."""

import itertools
import json
import tomllib

import numpy as np
import polars as pl
import pytest

from hushfed import DataError, load_spec
from hushfed.data.dataset import load_dataset
from hushfed.data.draft import draft_spec
from hushfed.data.schema import form_of

RNG = np.random.default_rng(0)
ROWS = 600
VISITS = pl.DataFrame(
    {
        "person": np.arange(ROWS) // 2,
        "income": RNG.integers(10_000, 9_000_000, ROWS),
        "age": RNG.integers(18, 90, ROWS),
        # 19 persons have "rare" in 38 rows; 20 have "just" in 20 rows, spelled in two ways.
        "ward": ["rare"] * 38 + ["just", "main", "JUST", "main"] * 10 + ["main"] * (ROWS - 78),
        "stay": RNG.random(ROWS),
    }
)


@pytest.fixture
def drafted(tmp_path):
    def call(rows=VISITS, overrides=None, **columns):
        rows.write_csv(path := tmp_path / "visits.csv")
        columns = {"client": "person", "target": "stay"} | columns
        draft = draft_spec(path, {k: v for k, v in columns.items() if v}, overrides or {})
        (out := tmp_path / "spec.toml").write_text(text := draft.text(out))
        return tomllib.loads(text), text, draft.notes, load_spec(out)

    return call


def test_it_is_private_and_holds_a_schema_alone(drafted):
    raw, _, _, spec = drafted()
    assert raw.keys() == {"name", "data", "privacy", "population", "model"}
    assert raw["privacy"] == {"epsilon": 3, "delta": 1e-5, "unit": "client"}
    assert raw["model"] == {"kind": "auto"}
    assert raw["data"]["encoding"] == {
        "source": "data",
        "scale": "private",
        "numeric": ["income", "age"],
        "categories": {"ward": ["just", "main"]},
    }
    training = len((dataset := load_dataset(spec)).clients.sizes)
    assert raw["population"]["size"] == round(training, -1) != training
    assert spec.data.encoding.is_derived
    assert form_of(spec).encoding == dataset.encoding


@pytest.mark.parametrize("column", ["income", "age", "stay"])
@pytest.mark.parametrize(("factor", "shift"), [(1000, 0), (1e-3, 0), (1, 1e6), (-7, 0.25)])
def test_the_text_does_not_follow_a_columns_scale(drafted, column, factor, shift):
    assert drafted(VISITS.with_columns(pl.col(column) * factor + shift))[1] == drafted()[1]


def test_many_units_get_a_smaller_holdout_and_delta(drafted):
    rows = pl.DataFrame({"person": np.arange(43_000), "a": RNG.random(43_000)})
    raw, *_ = drafted(rows.with_columns(stay=pl.col("a") > 0.5))
    assert (raw["data"]["holdout"], raw["privacy"]["delta"]) == (0.058, 1e-6)


def test_rare_classes_and_all_categories_of_few_units_are_marked(drafted):
    raw, text, _, _ = drafted(VISITS.head(398))
    assert raw["data"]["encoding"]["categories"] == {"ward": ["just", "main", "rare"]}
    assert '"rare"] # Review' in text
    raw, text, _, _ = drafted(target="ward")
    assert raw["data"]["encoding"]["classes"] == ["just", "main", "rare"]
    assert "# Review: fewer than 20 units have 'rare'." in text


def test_rare_segments_and_columns_of_rare_values_are_left_out(drafted):
    rows = VISITS.with_columns(town=pl.format("town {}", pl.col("person") % 30))
    raw, text, notes, _ = drafted(rows, segment="ward")
    assert raw["data"]["encoding"]["segments"] == ["just", "main"]
    assert "town" not in text
    assert "'town' has no value that 20 units share, and is left out of data.features." in notes


def test_ids_and_constants_are_no_features(drafted):
    rows = VISITS.with_columns(
        line=np.sort(RNG.choice(800, ROWS, replace=False)),
        hadm_id=RNG.choice(10**7, ROWS, replace=False),
        PatientNbr=pl.col("person") * 31,
        product=8.7e12,
        unit=pl.lit("kWh"),
        flag=pl.when(pl.col("age") > 50).then(1),
        body_mass_index=RNG.normal(25, 4, ROWS),
        uric_acid=RNG.normal(5, 1, ROWS).round(4),
    )
    raw, _, notes, _ = drafted(rows)
    kept = ["income", "age", "flag", "body_mass_index", "uric_acid", "ward"]
    assert raw["data"]["features"] == kept
    left_out = ["line", "hadm_id", "PatientNbr", "product", "unit"]
    assert [note.split("'")[1] for note in notes] == left_out


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (RNG.integers(0, 2, ROWS), "classification"),
        (RNG.integers(1, 3, ROWS), "classification"),
        (RNG.integers(0, 10, ROWS), "classification"),
        (RNG.poisson(0.6, ROWS), "regression"),
        (RNG.poisson(2, ROWS), "regression"),
        (RNG.integers(300, 9000, ROWS), "regression"),
    ],
)
def test_whole_numbers_get_their_task(drafted, values, task):
    assert drafted(VISITS.with_columns(stay=values))[0]["data"]["task"] == task


def test_statistics_describe_every_column_and_hold_nobody_out(drafted):
    raw, *_ = drafted(target=None, task="statistics")
    assert raw["data"]["features"] == ["income", "age", "stay", "ward"]
    assert ("model" in raw, "holdout" in raw["data"], raw["population"]) == (
        False,
        False,
        {"size": 300},
    )


@pytest.mark.parametrize(
    ("site", "person", "unit"),
    [
        (pl.int_range(ROWS), "person", "person"),
        (pl.col("person") % 3, "person", "person-at-site"),
        (pl.col("person") // 2, "person", "client"),
        (pl.col("person") % 3, None, "client"),
    ],
)
def test_the_unit_is_weakened_only_where_persons_are_named(drafted, site, person, unit):
    raw, _, _, spec = drafted(VISITS.with_columns(site=site), client="site", person=person)
    assert raw["privacy"]["unit"] == unit
    if unit == "person-at-site":
        fewest = load_dataset(spec).unit_counts.min()
        assert raw["training"] == {"min_examples": fewest // 10 * 10}
        assert raw["data"]["holdout_by"] == "rows"
    else:
        assert "training" not in raw


def test_a_few_shared_devices_do_not_weaken_the_unit(drafted):
    rows = VISITS.with_columns(device=pl.int_range(ROWS).replace(2, 0))
    with pytest.raises(DataError, match="has rows of the persons"):
        drafted(rows, client="device", person="person")


def test_flat_arrays_are_scaled_privately_and_images_are_not(tmp_path):
    for shape, kind in (((3,), "auto"), ((3, 3), "mlp")):
        x, client = RNG.random((ROWS, *shape)), np.arange(ROWS)
        np.savez(path := tmp_path / "rows.npz", x=x, y=client % 2, client=client)
        spec = draft_spec(path, {}, {}).spec
        assert (spec.model.kind, spec.privacy.epsilon, spec.seed) == (kind, 3, None)
        assert spec.data.encoding.is_derived
        assert form_of(spec).input_shape == load_dataset(spec).sample()[0].shape[1:]


def test_public_tasks(public_data):
    for name, known in json.loads(public_data("tables/tasks.json").read_text()).items():
        path = public_data(f"tables/{name}.train.csv")
        data = draft_spec(path, {"client": "person", "target": known["target"]}, {}).spec.data
        assert data.task == known["task"]
        assert {*data.features, "person", known["target"]} == set(
            pl.read_csv(path, n_rows=0).columns
        )


def test_arrays_that_name_persons_protect_them(tmp_path):
    x, client = RNG.random((ROWS, 2)), np.arange(ROWS)
    np.savez(path := tmp_path / "rows.npz", x=x, y=client % 2, client=client, person=client // 3)
    raw = draft_spec(path, {}, {}).raw
    assert (raw["privacy"]["unit"], raw["population"]["size"] <= ROWS / 3) == ("person", True)


def test_a_folder_of_images_gets_a_private_draft(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for client, label in itertools.product("abc", ("cat", "dog")):
        (folder := tmp_path / "photos" / client / label).mkdir(parents=True)
        image.new("RGB", (4, 4)).save(folder / "0.png")
    spec = draft_spec(tmp_path / "photos", {}, {}).spec
    assert (spec.privacy.unit, spec.data.encoding.classes) == ("client", ("cat", "dog"))
    assert form_of(spec).input_shape == load_dataset(spec).sample()[0].shape[1:]
