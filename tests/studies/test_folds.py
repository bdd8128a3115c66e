"""Folds hold whole units, and never the test rows."""

from pathlib import Path

import numpy as np
import pytest
from toys import blobs

import hushfed
from hushfed.data import disk
from hushfed.data.dataset import load_dataset
from hushfed.data.folds import load_folds
from hushfed.studies.trials import for_a_fold

PRIVATE = {"aggregation.clip": 1.0, "privacy.delta": 1e-5, "privacy.noise_multiplier": 2.0}


def labelled(arrays, name):
    """The first feature says whose row it is."""
    arrays["x"][:, 0] = arrays[name]
    return arrays


def trained_rows(dataset):
    block = dataset.clients.select(np.arange(len(dataset.clients.sizes)))
    return block.x[block.groups.rows()]


@pytest.mark.parametrize("where", ["memory", "disk", "portable"])
def test_each_person_is_scored_once_and_trains_in_the_other_folds(write_spec, monkeypatch, where):
    arrays = blobs(22, rows=list(range(1, 23)))
    arrays["person"] = arrays["client"] % 11
    if where == "disk":
        monkeypatch.setattr(disk, "MEMORY_BYTES", 100)
    path = write_spec(PRIVATE | {"privacy.unit": "person"}, labelled(arrays, "person"))
    folds = load_folds(hushfed.load_spec(path), 3)
    folds = folds.portable() if where == "portable" else folds

    scored = [set(folds.validation(fold).x[:, 0]) for fold in range(3)]
    assert all(scored) and sorted(person for fold in scored for person in fold) == list(range(11))
    for fold, held in enumerate(scored):
        training, others = folds.training(fold), ~np.isin(arrays["person"], list(held))
        assert sorted(trained_rows(training)[:, 1]) == sorted(arrays["x"][others, 1])
        devices = training.devices.sizes[training.devices.of_unit.rows()]
        assert sorted(devices) == sorted(np.unique(arrays["client"][others]) + 1)


def test_every_fold_has_rows_where_many_clients_are_empty(write_spec):
    arrays = blobs(6)
    del arrays["client"]
    partition = {"scheme": "dirichlet", "clients": 60, "alpha": 0.03}
    spec = hushfed.load_spec(write_spec({"data.partition": partition}, arrays))
    filled = np.count_nonzero(load_folds(spec, 2).whole.clients.sizes)
    folds = load_folds(spec, filled)
    assert filled < 30 and all(len(folds.validation(fold).y) for fold in range(filled))


@pytest.mark.parametrize("kept", ["holdout", "rows", "test_path", "bundled"])
def test_poisoned_test_rows_change_nothing(write_spec, sweep, kept):
    arrays, test = blobs(12), blobs(4, seed=1)
    arrays["y"] *= 2
    settings = {"data.holdout": 0.25} if kept in ("holdout", "rows") else {}
    settings |= {"data.holdout_by": "rows"} if kept == "rows" else {}
    settings |= {"data.test_path": "test.npz"} if kept == "test_path" else {}
    if kept == "bundled":
        arrays |= {"x_test": test["x"], "y_test": test["y"] * 2}
        arrays |= {"x_train": arrays.pop("x"), "y_train": arrays.pop("y")}
    np.savez("test.npz", **test)
    spec = hushfed.load_spec(write_spec(settings, arrays))
    clean = sweep("training.lr=0.01,0.3", out="clean").json

    # Wild inputs, and a class between the others that no training row has.
    if kept == "bundled":
        arrays["x_test"][:], arrays["y_test"][:] = 1e6, 1
    elif kept == "test_path":
        Path("test.npz").write_text("not even an archive")
    else:
        held = np.isin(arrays["x"][:, 0], load_dataset(spec).test.x[:, 0])
        assert held.sum() >= 18
        arrays["x"][held], arrays["y"][held] = 1e6, 1
    write_spec(settings, arrays)
    assert sweep("training.lr=0.01,0.3", out="poisoned").json == clean
    # On the four clients that a holdout leaves in a fold, the higher rate overfits.
    assert clean["best"] == {"training.lr": 0.01 if kept == "holdout" else 0.3}


def test_a_fold_keeps_every_rate_and_the_noise():
    spec = hushfed.load_spec(
        {
            "training": {"cohort": 100, "min_cohort": 20},
            "schedule": {"from_round": [5], "cohort": [250]},
            "privacy": {"delta": 1e-5, "noise_multiplier": 1.5},
        }
    )
    fold = for_a_fold(spec, units=1000, folds=5)
    assert (fold.population.size, fold.training.cohort, fold.training.min_cohort) == (800, 80, 16)
    assert (fold.schedule.cohort, fold.privacy.noise_multiplier) == ((200,), 1.5)
    assert fold.privacy.evaluate is False
