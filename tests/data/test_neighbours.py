"""One unit's data changes nothing but its own vector, from the files to the published copy.

Two data sets differ in one odd unit. Both are trained for one unsampled round on the same noise.
"""

import itertools
import random
import re
import sqlite3
from contextlib import closing
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from hushfed import Federation, load_spec
from hushfed.data import dataset, disk
from hushfed.data.format1 import HoldoutByPosition
from hushfed.data.tags import NUMBERS, Tags
from hushfed.randomness import Randomness
from hushfed.runs.folder import RunFolder
from hushfed.simulation.api import train_in

UNITS, ROWS, CLIP, LR = 24, 8, 0.01, 0.5
AT_SITE, PERSONS = "person-at-site", 4
TABLES = ("csv", "folder", "parquet", "frame")
ARRAYS = ("npz", "npz folder", "on disk", "tensors", "callable")
WINDOWS = {
    "midpoint": {"length": 2, "stride": 2},
    "forecast": {"length": 1, "horizon": 1, "stride": 2},
}


class Case(NamedTuple):
    source: str
    holdout: str | None = None
    unit: str = "client"
    window: str | None = None
    oddity: str = "plain"
    odd: int = 0  # Which unit.


def first_row(**cells):
    return lambda rows: [rows[0] | cells, *rows[1:]]


def month_first(rows):
    return [row | {"day": f"01/{13 + i}/2024"} for i, row in enumerate(rows)]


ODDITIES = {
    "plain": first_row(a="9.999", y="1"),
    "rare category": first_row(colour="mauve"),
    "word among codes": first_row(grade="many"),
    "lone cell": first_row(spare="5"),
    "gap": first_row(a=None),
    "decimal comma": first_row(a="2,5"),
    "fractional target": first_row(y="0.5"),
    "like a total": first_row(note="Total"),
    "other dates": month_first,
    "slower clock": lambda rows: [r | {"day": f"2024-{i + 1:02}-01"} for i, r in enumerate(rows)],
}


def rows_of(unit, case):
    """As text. The days run over a month's end, and the amounts could be thousands."""
    rng = random.Random(unit)
    days = [
        *(f"{day}/01/2024" for day in range(28, 32)),
        *(f"0{day}/02/2024" for day in (1, 2, 3, 4)),
    ]
    devices = "ab" if case.unit == "person" else [""]
    return [
        {
            "note": "seen",
            "id": f"home {unit:02}{device}",
            "owner": f"person {unit:02}" + (f"/{i % PERSONS}" if case.unit == AT_SITE else ""),
            "day": day,
            "a": f"{rng.uniform(1, 9):.3f}",
            "b": str(rng.randrange(10)),
            "colour": rng.choice(["red", "blue"]),
            "grade": rng.choice(["none", "1", "2"]),
            "spare": None,
            "y": rng.choice("01"),
        }
        for device in devices
        for i, day in enumerate(days)
    ]


def neighbours(case):
    """Without the odd unit and with it. Where the unit is the example, one row is replaced.

    A person at a site is replaced by one with more rows, which are scattered among the others'.
    """
    units = [rows_of(unit, case) for unit in range(UNITS)]
    before, own, after = units[: case.odd], units[case.odd], units[case.odd + 1 :]
    odd = ODDITIES[case.oddity](own[:ROWS]) + own[ROWS:]
    if case.unit == AT_SITE:
        odd = [odd[0], odd[0], *odd[1:3], odd[0], *odd[3:]]
    sides = (own if case.unit in ("example", AT_SITE) else [], odd)
    return [
        pl.DataFrame(list(itertools.chain(*before, side, *after)), infer_schema_length=None)
        for side in sides
    ]


def stored(table, case, folder):
    """The keys of [data] that lead to these rows, or a Federation."""
    folder.mkdir()
    clients = table.partition_by("id", as_dict=True)
    if case.source == "frame":
        return {}, Federation.from_frame(table)
    if case.source == "folder":
        for (name,), rows in clients.items():
            columns = rows.drop("id").columns  # The first file has them in an order of its own.
            rows.select(columns[::-1] if name < "home 01" else columns).write_csv(
                folder / f"{name}.csv"
            )
        return {"path": folder}, None
    if case.source in TABLES:
        getattr(table, f"write_{case.source}")(path := folder / f"rows.{case.source}")
        return {"path": path}, None

    def arrays(rows):
        return {
            "x": rows.select(pl.col("a", "b").cast(float) / 10).to_numpy(order="c"),
            "y": rows["y"].cast(int).to_numpy(),
            "time": rows["day"].str.to_date("%d/%m/%Y").to_physical().to_numpy(),
            "client": np.array(rows["id"].to_list()),
            "person": np.array(rows["owner"].to_list()),
        }

    if case.source == "tensors":
        return {}, Federation.from_tensors(**arrays(table))
    if case.source == "callable":
        own = {name: arrays(rows) for (name,), rows in clients.items()}
        return {}, Federation.from_callable(
            lambda name: (own[name]["x"], own[name]["y"]), list(own)
        )
    if case.source == "npz folder":
        for (name,), rows in clients.items():
            np.savez(folder / f"{name}.npz", **arrays(rows))
        return {"path": folder}, None
    np.savez(folder / "rows.npz", **arrays(table))
    return {"path": folder / "rows.npz"}, None


def spec_of(case, source_keys):
    """It leaves the features, the task and every spelling open."""
    encoding = (
        {"target_range": [0, 1]} if case.oddity == "fractional target" else {"classes": [0, 1]}
    )
    data = {"encoding": encoding | {"source": "public"}} | source_keys
    if case.source in TABLES:
        data["encoding"]["ranges"] = {"b": [0, 9], "a": [0, 10]}
        data["encoding"]["categories"] = {
            "colour": ["red", "blue"],
            "grade": ["none", 1, 2, "many"],
        }
        data |= {"client": "id", "target": "y", "time": "day"}
        data |= {"person": "owner"} if case.unit in ("person", AT_SITE) else {}
    data |= {"time": data.get("time", "time")} if case.holdout == "time" else {}
    data |= {"holdout": 0.25, "holdout_by": case.holdout} if case.holdout else {}
    data |= {"window": WINDOWS[case.window]} if case.window else {}
    if case.window == "forecast":
        data["encoding"] = {k: v for k, v in data["encoding"].items() if k != "classes"}
    training = {"rounds": 1, "sampling": "all", "batch_size": 2, "lr": LR}
    if case.unit == "example":
        training |= {"batch_size": "full", "min_examples": trained_rows(case)}
    elif case.unit == AT_SITE:
        training |= {"batch_size": "full"}
    return {
        "name": "neighbours",
        "data": data,
        "training": training,
        "aggregation": {"clip": CLIP, "weighting": "equal"},
        "privacy": {"noise_multiplier": 2.0, "delta": 1e-5, "unit": case.unit},
        "population": {"size": UNITS},
        "run": {"threads": 1},
    }


def trained_rows(case):
    return (ROWS // 2 if case.window else ROWS) * (3 if case.holdout == "rows" else 4) // 4


def copied(folder):
    """Everything in a published copy but the weights, with each hash blanked."""
    found = {}
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        if file.suffix == ".sqlite":
            with closing(sqlite3.connect(file)) as ledger:
                text = "\n".join(ledger.iterdump())
        elif file.suffix == ".safetensors":
            with safetensors.safe_open(file, "np") as model:
                shapes = {key: model.get_slice(key).get_shape() for key in sorted(model.keys())}
                text = str((sorted(model.metadata().items()), shapes))
        else:
            text = file.read_text(encoding="utf-8")
        found[file.name] = re.sub(r"\b[0-9a-f]{12,}\b", "HASH", text)
    return found


@pytest.fixture
def moved(tmp_path, monkeypatch, cli):
    """How far the odd unit moves the published model, as a share of what the guarantee allows."""
    seeded = Randomness.key  # `publish` refuses a seed in the spec, so the system's keys repeat.
    monkeypatch.setattr(
        Randomness, "key", lambda self, *of: seeded(Randomness(self.seed or 0), *of)
    )

    def measure(case, name=""):
        if case.source == "on disk":
            monkeypatch.setattr(disk, "MEMORY_BYTES", 100)
        copies, weights = [], []
        for side, table in enumerate(neighbours(case)):
            keys, given = stored(table, case, tmp_path / f"data{side}{name}")
            run, public = tmp_path / f"run{side}{name}", tmp_path / f"public{side}{name}"
            train_in(RunFolder(run), load_spec(spec_of(case, keys)), data=given)
            done = cli("publish", run, "--out", public)
            assert done.status == 0, done.err
            copies.append(copied(public))
            tensors = safetensors.numpy.load_file(public / "model.safetensors")
            weights.append(np.concatenate([tensors[key].ravel() for key in sorted(tensors)]))
        assert copies[0] == copies[1]
        # Replacing a row is zeroing it twice, in one step whose divisor is the client's rows.
        sensitivity = 2 * CLIP * LR / trained_rows(case) if case.unit == "example" else CLIP
        divisor = UNITS
        if case.unit == AT_SITE:  # The same, with the site's persons as divisor.
            loaded = dataset.load_dataset(load_spec(spec_of(case, keys)), given)
            persons = dict(zip(loaded.names, loaded.unit_counts, strict=True))
            sensitivity = 2 * CLIP * LR / (persons.get(f"home {case.odd:02}") or PERSONS)
            divisor = np.count_nonzero(loaded.unit_counts)
        return np.linalg.norm(weights[0] - weights[1]) / (sensitivity / divisor)

    return measure


def is_possible(case):
    if case.unit == AT_SITE:
        by_row = is_possible(case._replace(unit="example"))
        return by_row and not case.window and case.source != "callable"
    if case.source in ARRAYS and (case.window or case.oddity != "plain"):
        return False
    if case.source == "callable" and (case.unit == "person" or case.holdout in ("rows", "time")):
        return False
    if case.oddity in ("other dates", "slower clock"):
        return case.unit != "example" and (case.window or case.holdout == "time")
    # With the example as unit both are refused.
    return not (
        case.unit == "example" and (case.holdout == "time" or case.oddity == "like a total")
    )


def covering_cases():
    """Seeded. Each source meets each holdout and unit, and each oddity meets each unit."""
    units = ("client", "person", "example", AT_SITE)
    axes = (TABLES + ARRAYS, (None, "clients", "rows", "time"), units)
    every = [
        Case(*values) for values in itertools.product(*axes, (None, *WINDOWS), ODDITIES, (0, 11))
    ]
    random.Random(0).shuffle(every := list(filter(is_possible, every)))
    pairs = (
        "source holdout",
        "source unit",
        "oddity unit",
        "holdout unit window",
        "holdout odd",
        "oddity window",
    )

    def meetings(case):
        return {(pair, *(getattr(case, axis) for axis in pair.split())) for pair in pairs}

    left = {case: meetings(case) for case in every}
    while left:
        yield (best := max(left, key=lambda case: len(left[case])))
        met = left[best]
        left = {case: new for case, own in left.items() if (new := own - met)}


@pytest.mark.parametrize("case", list(covering_cases()), ids=lambda case: "-".join(map(str, case)))
def test_one_unit_moves_the_published_copy_by_its_own_vector_alone(moved, case):
    assert moved(case) <= 1.01  # The weights are float32.


@pytest.mark.parametrize("oddity", [name for name in ODDITIES if name != "slower clock"])
@pytest.mark.parametrize("source", TABLES)
def test_one_unit_changes_no_others_cells(tmp_path, source, oddity):
    """The cell form, which private scaling, trees and statistics work on."""
    case, found = Case(source, "clients", oddity=oddity, odd=11 * (len(oddity) % 2)), []
    for side, table in enumerate(neighbours(case)):
        keys, given = stored(table, case, tmp_path / str(side))
        raw = spec_of(case, keys | {"segment": "note"})
        raw["data"]["encoding"] |= {
            "scale": "private",
            "ranges": {},
            "numeric": ["b", "a", "spare"],
        }
        raw["data"]["encoding"]["segments"] = ["seen"]
        loaded, units = dataset.load_dataset(load_spec(raw), given), {}
        sides = (loaded.clients, loaded.names), (loaded.held_out_clients, loaded.held_out_names)
        for is_held, (clients, names) in enumerate(sides):
            for number, name in enumerate(names):
                rows = clients.select(np.array([number])).take(np.arange(ROWS)[None])
                units[name] = is_held, *(part.tobytes() for part in rows)
        units.pop(f"home {case.odd:02}", None)
        found.append((loaded.encoding, units))
    assert found[0] == found[1]
    assert len(found[0][1]) == UNITS - 1


def test_a_unit_that_trains_moves_it_by_all_that_is_allowed(moved):
    assert moved(Case("csv", "clients")) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("holdout", ["clients", "rows"])
def test_a_holdout_by_position_is_caught(moved, monkeypatch, holdout):
    monkeypatch.setattr(HoldoutByPosition, "tags", dataset.Holdout.tags)
    monkeypatch.setattr(dataset, "Holdout", HoldoutByPosition)
    assert moved(Case("csv", holdout)) > 1.5


def test_clipping_a_persons_rows_one_by_one_is_caught(moved, monkeypatch):
    assert 0 < moved(case := Case("csv", unit=AT_SITE)) <= 1.01
    monkeypatch.setattr(dataset.Persons, "of", lambda *_: None)
    monkeypatch.setattr(dataset.Dataset, "unit_counts", np.full(UNITS, PERSONS))
    assert moved(case._replace(source="parquet"), "again") > 1.5


def test_one_decimal_mark_for_all_units_is_caught(moved, monkeypatch):
    monkeypatch.setattr(dataset, "scope_of", lambda spec: "file")
    assert moved(Case("csv", oddity="decimal comma")) > 1.5


def test_batches_that_follow_a_clients_number_are_caught(moved, monkeypatch):
    by_tag = Tags.seeds
    monkeypatch.setattr(Tags, "seeds", lambda _, *drawn: by_tag(NUMBERS, *drawn))
    assert moved(Case("csv")) > 1.5
