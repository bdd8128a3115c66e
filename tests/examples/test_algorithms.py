"""The examples of an algorithm of one's own, simulated. tests/deployment serves them."""

import runpy
from pathlib import Path

import pytest
import torch

import hushfed

EXAMPLES = Path(__file__).parents[2] / "examples"
quadratic = runpy.run_path(str(EXAMPLES / "populations/quadratic.py"))
SCAFFOLD, KMEANS = (EXAMPLES / "algorithms" / name for name in ("scaffold.py", "kmeans.py"))


@pytest.mark.parametrize("file", [SCAFFOLD, KMEANS])
def test_each_is_under_60_lines(file):
    assert len(file.read_text().splitlines()) < 60


def test_scaffold_reaches_the_optimum_from_which_fedavg_drifts():
    settings = {"training.rounds": 30, "training.local_epochs": 10}
    fedavg = quadratic["train"](settings).model.weight.item()
    scaffold = quadratic["train"](settings | {"training.algorithm": f"{SCAFFOLD}:Scaffold"})
    assert scaffold.model.weight.item() == pytest.approx(quadratic["GLOBAL_OPTIMUM"], abs=1e-4)
    assert fedavg == pytest.approx(quadratic["closed_form"](10, 0.0), abs=1e-4)
    assert abs(fedavg - quadratic["GLOBAL_OPTIMUM"]) > 0.5


def test_the_scaffold_script_prints_the_same(capsys):
    runpy.run_path(str(SCAFFOLD), run_name="__main__")
    optimum, fedavg, scaffold = map(float, capsys.readouterr().out.split()[1::2])
    assert abs(scaffold - optimum) < 1e-3 < 0.5 < abs(fedavg - optimum)


def test_private_k_means_finds_the_clusters():
    torch.manual_seed(0)
    names = runpy.run_path(str(KMEANS), run_name="__main__")
    result, truth = names["result"], names["truth"]
    assert result.summary["privacy"]["epsilon"] <= 1
    assert torch.cdist(truth, result.model.centres).amin(1).max() < 0.15


def test_k_means_without_noise_is_lloyds_algorithm():
    x = torch.randn(60, 2, generator=torch.Generator().manual_seed(0)) / 5
    algorithm = runpy.run_path(str(KMEANS))["KMeans"]((2,))
    centres = algorithm.start()["centres"]
    for _ in range(3):
        nearest = torch.cdist(x, centres).argmin(1)
        centres = torch.stack([x[nearest == cluster].mean(0) for cluster in range(3)])
    data = hushfed.Federation.from_tensors(x, torch.zeros(60), torch.arange(60) // 4)
    result = hushfed.simulate({"training": {"rounds": 3}}, data=data, algorithm=algorithm)
    torch.testing.assert_close(result.model.centres, centres)


def test_the_audit_of_an_algorithm_tests_its_mechanism(tmp_path):
    data = hushfed.Federation.from_tensors(torch.rand(40, 2), torch.zeros(40), torch.arange(40))
    spec = {"seed": 0, "training": {"rounds": 2}, "aggregation": {"clip": 1.0}}
    spec["privacy"] = {"epsilon": 2.0, "delta": 1e-5}
    given = {"data": data, "out": tmp_path, "algorithm": runpy.run_path(str(KMEANS))["KMeans"]}
    hushfed.simulate(spec, **given)
    audit = hushfed.audit(spec, effort=0.05, **given).summary
    assert (audit["verdict"], audit["results"]) == ("inconclusive", [])
    assert audit["release"]["canaries"]["estimate"] == pytest.approx(2, abs=0.3)
