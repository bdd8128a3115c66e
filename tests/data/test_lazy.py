"""Data sets and folders of images, which are read as they are needed."""

import json
import random
import weakref

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from toys import Constant, blobs, flat

import hushfed

X, Y, CLIENT = (torch.tensor(array) for array in blobs(6, [3, 4, 5, 6, 7, 8]).values())
SPEC = {"seed": 0, "training": {"rounds": 2, "batch_size": 4, "local_epochs": 2}}
PRIVATE = {"aggregation.clip": 1.0, "privacy": {"noise_multiplier": 1.0, "delta": 1e-5}}
from_dataset = hushfed.Federation.from_dataset


def run(data, settings=None, model=None, **more):
    return hushfed.simulate(hushfed.load_spec(SPEC, settings), model, data, **more)


class Made:
    def __init__(self, make, count=None):
        self.make, self.count = make, count or len(X)

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.make(number)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data.holdout": 0.4},
        {"data.holdout": 0.3, "data.holdout_by": "rows", "evaluation": {}},
        PRIVATE | {"privacy.unit": "example", "training.min_examples": 4},
        {"hostile": {"share": 0.4, "attack": "flipped_labels"}},
    ],
)
def test_a_data_set_trains_as_its_tensors_do(settings):
    rows = TensorDataset(X, Y)
    lazy = run(from_dataset(rows, CLIENT, test=rows), settings)
    eager = run(hushfed.Federation.from_tensors(X, Y, CLIENT, test=(X, Y)), settings)
    assert_close(flat(lazy.model), flat(eager.model))
    assert lazy.summary["quality"]["loss"] == pytest.approx(eager.summary["quality"]["loss"], 1e-4)


def test_dictionaries_give_named_inputs_a_target_and_a_client():
    class Named(nn.Linear):
        def forward(self, left, right):
            return super().forward(torch.cat([left, right], 1))

    def item(i):
        inputs = {"left": X[i, :2].tolist(), "right": X[i, 2:].tolist()}
        return inputs | {"text": "unused", "user": int(CLIENT[i]), "label": int(Y[i])}

    model, x = Named(4, 3), {"left": X[:, :2], "right": X[:, 2:]}
    lazy = run(from_dataset(Made(item), "user", test=Made(item)), model=model)
    eager = run(hushfed.Federation.from_tensors(x, Y, CLIENT), model=model)
    assert_close(flat(lazy.model), flat(eager.model))


def draws_in_training(settings=None, first=0, **more):
    """For each row, what its transform drew from torch, NumPy and Python at each reading."""
    seen, rows = {}, list(range(first, len(X)))

    def item(i):
        drawn = [torch.rand(1).item(), np.random.rand(), random.random()]
        return torch.tensor([rows[i], *drawn]), torch.tensor(drawn[0])

    def update(model, batches, context):
        for x, y in (batch for _ in range(2) for batch in batches):
            assert x[:, 1].equal(y)  # The target is of the same reading as its input.
            for row, *drawn in x.tolist():
                seen.setdefault(row, set()).update(drawn)

    data = from_dataset(Made(item, len(rows)), CLIENT[rows])
    run(data, settings, Constant(), client_update=update, **more)
    return seen


def test_augmentation_is_fresh_at_each_reading_and_repeats_under_a_seed():
    state, first = (torch.get_rng_state(), random.getstate()), draws_in_training()
    assert torch.get_rng_state().equal(state[0]) and random.getstate() == state[1]
    assert min(map(len, first.values())) == 3 * 2 * 2  # Generators, passes and rounds.
    assert len(set().union(*first.values())) == sum(map(len, first.values()))
    assert first == draws_in_training({"run.threads": 1})
    assert not first[0] & draws_in_training({"seed": 1})[0]
    assert not draws_in_training({"seed": None})[0] & draws_in_training({"seed": None})[0]


def test_one_clients_items_change_no_others_draws():
    fewer, every = draws_in_training(first=3), draws_in_training()
    assert fewer == {row: drawn for row, drawn in every.items() if row >= 3}


def test_an_augmented_run_resumes_where_it_was(tmp_path):
    data = from_dataset(Made(lambda i: (X[i] + torch.randn(4), Y[i])), CLIENT)
    run(data, {"training.rounds": 1}, out=tmp_path)
    assert flat(run(data, out=tmp_path, resume=True).model).equal(flat(run(data).model))


def test_no_item_is_kept_and_a_step_reads_one_batch():
    alive, reads, per_step = weakref.WeakSet(), [], []

    def item(i):
        alive.add(x := X[i].clone())
        reads.append(len(alive))
        return x, Y[i]

    def update(model, batches, context):
        before = len(reads)
        next(iter(batches))
        per_step.append(len(reads) - before)

    data = from_dataset(Made(item), CLIENT)
    assert not reads
    run(data, {"run.threads": 1}, client_update=update)
    assert max(reads) == 1 and max(per_step) == 4


@pytest.mark.parametrize(
    ("dataset", "client", "message"),
    [
        (DataLoader(TensorDataset(X, Y)), CLIENT, "no loader"),
        (TensorDataset(X, Y), CLIENT[1:], "one client id for each"),
        (TensorDataset(X), CLIENT, "must be a pair"),
        (
            Made(lambda i: (X[i, : 3 + (i == 9)], 0)),
            CLIENT,
            r"item 9 has float32 input of shape \(4,",
        ),
        (Made(lambda i: (X[i] / (i - 7), 0)), CLIENT, "item 7 is not finite"),
        (Made(lambda i: {"x": X[i], "kind": 0}), CLIENT, "Name the target's as target"),
        (Made(lambda i: {"x": X[i], "y": 0}), "user", "items without 'user'"),
    ],
)
def test_a_faulty_data_set_is_named(dataset, client, message):
    with pytest.raises(hushfed.DataError, match=message):
        run(from_dataset(dataset, client))


def test_ray_is_refused_since_it_would_keep_one_draw():
    with pytest.raises(hushfed.DataError, match="read afresh in each round"):
        run(from_dataset(TensorDataset(X, Y), CLIENT), {"run.backend": "ray"})


def write_images(folder, count=2):
    """In the sizes, modes and formats that a real folder mixes."""
    for name, level in (("dark", 40), ("light", 210)):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            Image.new("RGB", (20 + i, 9), (level,) * 3).save(folder / name / f"{i}.JPG")
        Image.new("L", (5, 5), level).save(folder / name / "grey.png")
        Image.fromarray(np.full((6, 6), level * 256, np.uint16)).save(folder / name / "deep.png")
        (folder / name / "._grey.png").write_bytes(b"no image")


def test_a_folder_of_images_for_each_client_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("all/ann", "all/bo", "all/cy", "test"):
        write_images(tmp_path / folder)
    data = '[data]\npath = "all"\ntest_path = "test"\narrays.shape = [1, 2, 2]\n'
    (tmp_path / "spec.toml").write_text(f"{data}[training]\nrounds = 20\nlr = 1.0\n")
    summary = json.loads(cli("simulate", "spec.toml", "--out", "run", "--json").out)
    assert (summary["clients"]["training"], summary["clients"]["examples"]) == (3, 24)
    assert summary["quality"]["recall"] == {"dark": 1.0, "light": 1.0}
    assert cli("predict", "run", "all/bo", "--out", "found.csv").status == 0
    found = pl.read_csv("found.csv")
    assert len(found) == 8 and found["file"].str.starts_with(found["prediction"]).all()

    (tmp_path / "all/bo/dark/torn.png").write_bytes(b"no image")
    assert "torn.png cannot be read as an image" in cli("plan", "spec.toml").err
    (tmp_path / "all/bo/dark/torn.png").rename(tmp_path / "all/bo/torn.png")
    assert "at bo/torn.png. Put each image in CLIENT/CLASS/" in cli("plan", "spec.toml").err
    (tmp_path / "all/bo/up").symlink_to("..")
    assert "up is a link to a folder that holds it" in cli("plan", "spec.toml").err
    assert "up to 4,096" in cli("plan", "spec.toml", "--set", "data.arrays.shape=[1,9,9999]").err
