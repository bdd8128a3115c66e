"""A person's rows at a client that holds many persons are one unit."""

import json

import numpy as np
import pytest
import torch
from deployment.rig import CENTRAL, SECURE, Rig, weights
from torch import nn
from toys import blobs

import hushfed
from hushfed.data.dataset import load_dataset
from hushfed.rounds.algorithm import Request
from hushfed.simulation.setup import set_up

AT_SITE = CENTRAL | {"privacy.unit": "person-at-site", "training.batch_size": "full"}
HELD = {"data.holdout": 0.3, "data.holdout_by": "rows"}
CLIP, NOISE, WIDTH = 0.1, 2.0, 20_000
SUMS = f"""
import torch
from hushfed.rounds.algorithm import Algorithm, Query
class Sums(Algorithm):
    def start(self):
        return {{"mean": torch.zeros({WIDTH})}}
    def query(self, state):
        return Query({WIDTH})
    def answer(self, query, client):
        return torch.nn.functional.pad(client.y.sum().float()[None], (0, {WIDTH} - 1))
    def update(self, state, release):
        return {{"mean": release.mean}}
"""


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return self.values[:1].expand(len(x), 1)


def sums(tmp_path):
    (file := tmp_path / "sums.py").write_text(SUMS)
    return {"training.algorithm": f"{file}:Sums"}


def site(last):
    """Four persons of two rows, and a fifth whose rows lie among theirs."""
    y, person = np.r_[np.full(8, 0.01), last], np.r_[np.arange(8) // 2, np.full(len(last), 4)]
    order = np.random.default_rng(0).permutation(len(y))
    x, client = np.zeros((len(y), 1), "f4"), np.zeros(len(y), int)
    return hushfed.Federation.from_tensors(x, y[order].astype("f4"), client, person=person[order])


def setup_of(settings, data, model=None):
    base = {"seed": 0, "model": {"loss": "mse"}, "training": {"rounds": 1, "lr": 1.0}}
    return set_up(hushfed.load_spec(base, AT_SITE | settings), model, data)


def uploads(setup):
    request = Request(1, setup.algorithm.query(setup.first_state().server), bytes(32))
    return setup.client_side().uploads(request, setup.dataset.clients, np.array([0]))


@pytest.mark.parametrize("own", [False, True], ids=["dp-sgd", "any algorithm"])
def test_a_person_with_1000_huge_rows_shifts_the_upload_by_what_is_charged(own, tmp_path):
    settings = {"aggregation.weighting": "examples"} | (sums(tmp_path) if own else {})
    setups = [setup_of(settings, site(y), Mean()) for y in (np.full(1000, 1e9), np.zeros(1))]
    one, other = map(uploads, setups)
    assert one.weights.tolist() == other.weights.tolist() == [5]
    shift, event = float((one.rows - other.rows).norm()), setups[0].plan.claim.event
    assert shift == pytest.approx(CLIP / 5, rel=1e-4)
    assert (event.batch_rate, event.steps, event.multiplier) == (1, 1, NOISE)
    assert shift / float(one.rows[0, 1:].std()) == pytest.approx(1 / NOISE, rel=0.02)


def test_a_held_out_person_with_1000_rows_shifts_the_scores_as_one_row_does():
    settings = {"data.holdout": 0.5, "data.holdout_by": "rows", "evaluation": {}}

    def scores(last):
        setup = setup_of(settings, site(last), Mean())
        assert len(setup.dataset.test.y) >= len(last)
        return uploads(setup).scores

    torch.testing.assert_close(scores(np.full(1000, 1e9)), scores(np.full(1, 1e9)))
    assert 0 < float((scores(np.full(1000, 1e9)) - scores(np.zeros(3))).norm()) <= 2


@pytest.mark.parametrize("engine", ["loop", "batched", "fused", "factored"])
def test_with_next_to_no_noise_it_is_sgd_on_each_persons_clipped_mean_gradient(engine):
    torch.manual_seed(0)
    model, arrays = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)), blobs(1, rows=30)
    person = np.random.default_rng(0).integers(9, size=30)
    x, y, clipped = torch.tensor(arrays["x"]), torch.tensor(arrays["y"]).long(), []
    for one in np.unique(person):
        loss = nn.functional.cross_entropy(model(x[person == one]), y[person == one])
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters()))
        clipped.append(gradient * min(1, CLIP / float(gradient.norm())))
    quiet = {"run.engine": engine, "privacy.noise_multiplier": 0.001, "training.lr": 1.0}
    data = hushfed.Federation.from_tensors(**arrays, person=person)
    setup = set_up(hushfed.load_spec({"seed": 0}, AT_SITE | quiet), model, data)
    expected = -torch.stack(clipped).mean(0)
    torch.testing.assert_close(uploads(setup).rows[0].float(), expected, atol=6e-5, rtol=0)


def test_whole_persons_are_held_out_and_on_the_same_side_at_every_site():
    person, client = np.arange(1200) % 100, np.arange(1200) // 400
    x, y = person[:, None].astype("f4"), np.arange(1200) % 2
    data = hushfed.Federation.from_tensors(x, y, client, person=person)
    found = load_dataset(hushfed.load_spec({"seed": 0}, AT_SITE | HELD), data)
    trained, held = set(found.clients.x[found.clients.groups.rows(), 0]), set(found.test.x[:, 0])
    assert not trained & held
    assert 15 < len(held) < 45
    assert found.unit_counts.tolist() == [100 - len(held)] * 3
    assert found.own_test_persons.of_client.sizes.tolist() == [len(held)] * 3


def test_a_site_with_many_rows_and_too_few_persons_never_trains(tmp_path):
    arrays = blobs(2, rows=[40, 6])
    person = np.r_[np.arange(40) % 2, 2 + np.arange(6)]
    spec = hushfed.load_spec({"training": {"rounds": 1, "min_examples": 3}}, AT_SITE)
    data = hushfed.Federation.from_tensors(**arrays, person=person)
    hushfed.simulate(spec, data=data, out=tmp_path / "run")
    clients = json.loads((tmp_path / "run" / "summary.json").read_text())["clients"]
    assert clients == {"training": 2, "eligible": 1, "examples": 46, "persons": 8}
    assert json.loads((tmp_path / "run" / "rounds.jsonl").read_text())["included"] == 1


def test_clients_with_several_persons_are_refused_until_the_unit_is_stated():
    with pytest.raises(hushfed.DataError, match=r'set privacy.unit = "person-at-site"'):
        setup_of({"privacy.unit": "person"}, site(np.zeros(1)))


def rig_of(tmp_path, settings, **options):
    rig = Rig(tmp_path, AT_SITE | settings, rows=[30, 40, 50], **options)
    arrays = dict(np.load(tmp_path / "all.npz"))
    arrays["person"] = np.array([f"p{n}" for n in np.random.default_rng(0).integers(14, size=120)])
    np.savez(tmp_path / "all.npz", **arrays)
    for name in rig.names:
        own = arrays["client"] == int(name)
        np.savez(tmp_path / f"{name}.npz", **{k: arrays[k][own] for k in ("x", "y", "person")})
    return rig


@pytest.mark.parametrize("own", [False, True], ids=["dp-sgd", "any algorithm"])
def test_real_sites_end_where_the_simulation_does(own, tmp_path):
    sampled = {"training.batch_size": 2, "training.min_examples": 4, "evaluation": {}}
    settings = HELD | SECURE | {"aggregation.weighting": "examples"}
    rig, shown = rig_of(tmp_path, settings | (sums(tmp_path) if own else sampled)), []
    code = [tmp_path / "sums.py"] if own else []
    rig.run(code=code, consent=lambda terms: shown.append(terms) or True)
    np.testing.assert_allclose(weights(rig.out), weights(simulated := rig.simulated()), atol=2e-6)
    summary = json.loads((simulated / "summary.json").read_text())
    assert rig.summary["privacy"] == summary["privacy"]
    assert rig.summary["client_quality"] == pytest.approx(summary["client_quality"], abs=1e-4)
    for words in ("one person's rows at one site", "several sites gets less", "number of persons"):
        assert words in str(shown[0])


def test_its_budget_never_mixes_with_that_of_whole_persons(tmp_path, cli):
    for unit in ("person", "person-at-site"):
        terms = ("--epsilon", 50, "--delta", 1e-5, "--unit", unit)
        assert cli("budget", "create", tmp_path / f"{unit}.sqlite", *terms).status == 0
    rig = rig_of(tmp_path, {"seed": None, "privacy.ledger": tmp_path / "person.sqlite"})
    with pytest.raises(hushfed.HushfedError, match="budget for each person, and this run"):
        rig.simulated()
    rig.spec = hushfed.load_spec(rig.spec, {"privacy.ledger": tmp_path / "person-at-site.sqlite"})
    run = rig.simulated()
    assert cli("publish", run, "--out", tmp_path / "public").status == 0
    assert cli("verify", tmp_path / "public").status == 0
    assert "several sites" in (tmp_path / "public" / "report.html").read_text()
    child = {"model.init": run, "privacy.unit": "person", "data.path": tmp_path / "all.npz"}
    whole = hushfed.Federation.from_tensors(**(arrays := blobs(3)), person=arrays["client"])
    with pytest.raises(hushfed.SpecError, match="protects each person-at-site, and this one each"):
        hushfed.plan(hushfed.load_spec(rig.spec, child), data=whole)
