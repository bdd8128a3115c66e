import tomllib
from pathlib import Path

import numpy as np
import pytest
from toys import blobs

from hushfed import load_spec
from hushfed.data.dataset import load_dataset

ROLES = ("--client", "home", "--target", "kind")
MODEL = (
    "from torch import nn\ndef build(input_shape, outputs): return nn.Linear(*input_shape, outputs)"
)


@pytest.fixture(autouse=True)
def homes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = blobs(clients=30, features=2, classes=2)
    lines = [
        f"h{client},{'ab'[client % 2]},r{row},2024-01-{row % 28 + 1:02},{u},{v},{('no', 'yes')[y]}"
        for row, ((u, v), y, client) in enumerate(zip(*arrays.values(), strict=True))
    ]
    Path("homes.csv").write_text("\n".join(["home,area,reading,day,u,v,kind", *lines]))


def written(path="spec.toml"):
    return tomllib.loads(Path(path).read_text())


def test_a_draft_without_privacy_has_ranges_and_a_seed_and_runs_as_it_is(cli):
    spec, flags = Path("specs/spec.toml"), ["--segment", "area", "--no-privacy", "--json"]
    outcome = cli("init", "homes.csv", *ROLES, *flags, "--out", spec)
    assert (written(spec)["seed"], "privacy" in written(spec)) == (0, False)
    assert list(written(spec)["data"]["encoding"]["ranges"]) == ["u", "v"]
    assert [note.split()[0] for note in outcome.json["notes"][:2]] == ["'reading'", "'day'"]
    data = written(spec)["data"]
    assert (data["path"], data["holdout"], data["features"]) == ("../homes.csv", 0.1, ["u", "v"])
    assert (data["encoding"]["source"], data["encoding"]["classes"]) == ("data", ["no", "yes"])
    summary = cli("simulate", spec, "--out", "open", "--json").json
    assert summary["privacy"] is None
    dataset = load_dataset(load_spec(spec))
    rows, test = dataset.clients.groups.rows(), dataset.test
    inputs = np.c_[dataset.clients.x[rows], np.ones(len(rows))]
    *slopes, bias = np.linalg.lstsq(inputs, dataset.clients.y[rows])[0]
    centralized = ((test.x @ slopes + bias > 0.5) == test.y).mean()
    assert summary["quality"]["accuracy"] >= centralized > 0.5


def test_the_default_draft_runs_as_it_is_within_its_budget(cli):
    cli("init", "homes.csv", *ROLES, "--out", "spec.toml")
    summary = cli("simulate", "spec.toml", "--out", "run", "--json").json
    assert 2.9 < summary["privacy"]["epsilon"] <= 3


@pytest.mark.parametrize(
    "settings",
    [
        ["model.kind=linear", "training.optimizer=adam"],
        ["model.factory=model.py:build", "data.test_path=homes.csv"],
        ["data.holdout_by=time", "data.time=day"],
        ["data.holdout=0", "data.encoding.ranges.u=[-9, 9]"],
    ],
)
def test_settings_give_a_spec_that_works_from_another_folder(cli, settings):
    Path("model.py").write_text(MODEL)
    flags = [f"--set={setting}" for setting in settings]
    assert cli("init", "homes.csv", *ROLES, *flags, "--out", "specs/spec.toml").status == 0
    assert cli("plan", "specs/spec.toml").status == 0


def test_few_clients_hold_out_rows(cli):
    cli("init", "homes.csv", "--client", "area", "--target", "u", "--out", "spec.toml")
    data = written()["data"]
    assert (data["holdout_by"], data["task"]) == ("rows", "regression")


def test_a_column_with_a_stray_word_is_left_out_with_its_place(cli):
    with Path("homes.csv").open("a") as file:
        file.write("\nh0,a,r,2024-01-01,broken,1,no")
    outcome = cli("init", "homes.csv", *ROLES, "--out", "spec.toml")
    assert "'u' has 'broken' among its numbers, in row 181" in outcome.out


def test_a_number_that_stands_for_a_gap_is_pointed_out(cli):
    with Path("homes.csv").open("a") as file:
        file.write("\nh0,a,r,2024-01-01,-999,1,no" * 2)
    outcome = cli("init", "homes.csv", *ROLES, "--out", "spec.toml", "--json")
    [note] = [note for note in outcome.json["notes"] if "recurs" in note]
    assert ("in 'u'," in note, "data.missing=[-999]" in note) == (True, True)


def test_repeated_rows_are_not_held_out(cli):
    np.savez("rows.npz", x=np.eye(8), y=np.arange(8) % 2)
    flags = [f"--set=data.partition.{key}" for key in ("clients=20", "examples=2", "repeat=true")]
    assert cli("init", "rows.npz", *flags, "--out", "spec.toml").status == 0
    assert "holdout" not in written()["data"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["homes.csv", "--target", "kind"], "with --client"),
        (["homes.csv", "--client", "home"], "with --target"),
        (["homes.csv", "--client", "house", "--target", "kind"], "Did you mean 'home'"),
        (["homes.csv", *ROLES, "--epsilon=1", "--no-privacy"], "Leave one out"),
        (["homes.csv", *ROLES, "--set=privacy.epsilon=1", "--no-privacy"], "Leave one out"),
        (["homes.csv", *ROLES, "--epsilon=0"], "a number above 0"),
        (["homes.csv", *ROLES, "--task=statistics"], "Remove data.target"),
        (["homes.csv", *ROLES, "--task=regresion"], '"regression"'),
        (["gone.csv", *ROLES], "does not exist"),
        (["empty", *ROLES], "has no data"),
    ],
)
def test_bad_input_writes_nothing(cli, arguments, words):
    Path("empty").mkdir()
    outcome = cli("init", *arguments, "--out", "spec.toml")
    assert (outcome.status, words in outcome.err, Path("spec.toml").exists()) == (2, True, False)


def test_an_existing_file_is_kept(cli):
    Path("spec.toml").write_text("mine")
    assert cli("init", "homes.csv", *ROLES, "--out", "spec.toml").status == 2
    assert Path("spec.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "flags", "clients", "rows"),
    [
        ("heart_disease_4_hospitals.csv", "--client=hospital --target=num", 4, 920),
        ("randhie_panel.csv", "--client=zper --target=binexp --segment=site", 5292, 20_190),
        ("solar_17_homes_hourly.parquet", "--client=household --target=pv", 15, 148_920),
        ("messy/AirQualityUCI.csv", "--client=Time --target=T", 17, 9357),
        ("messy/worldbank_population.csv", "--set=data.partition.clients=5 --target=2015", 5, 262),
        ("messy/Absenteeism_at_work.xls", "--client=id --target=age", 32, 740),
        ("mnist.npz", "--set=data.partition.clients=100", 100, 70_000),
    ],
)
def test_real_files(cli, public_data, name, flags, clients, rows):
    arguments = ["init", public_data(name), *flags.split()]
    assert cli(*arguments, "--out", "private.toml").status == 0
    assert load_spec("private.toml").privacy.epsilon == 3
    assert cli(*arguments, "--no-privacy", "--out", "spec.toml").status == 0
    quick = ["--set=training.rounds=1", "--set=training.batch_size=full"]
    summary = cli("simulate", "spec.toml", *quick, "--out", "run", "--json").json
    assert summary["clients"]["training"] == clients
    assert summary["clients"]["examples"] + summary["quality"]["examples"] == rows
