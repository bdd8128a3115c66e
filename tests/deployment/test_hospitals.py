import runpy
from pathlib import Path

import hushfed

EXAMPLE = Path(__file__).parents[2] / "examples/hospitals"


def test_the_example_is_planned_as_it_will_be_served(tmp_path, public_data):
    split = runpy.run_path(str(EXAMPLE / "run.py"))["split"]
    sites = split(public_data("heart_disease_4_hospitals.csv"), tmp_path)
    rows = [len((tmp_path / f"sites/{site}.csv").read_text().splitlines()) - 1 for site in sites]
    assert rows == [303, 294, 123, 200]
    for task, rounds in {"statistics": 2, "model": 27}.items():
        spec = EXAMPLE / f"{task}.toml"
        with_data = hushfed.plan(hushfed.load_spec(spec, {"data.path": tmp_path / "sites"})).summary
        without = hushfed.plan(spec).summary
        assert with_data["privacy"] == without["privacy"]
        assert with_data["clients"]["eligible"] == 4
        assert (without["privacy"]["unit"], without["rounds"]["planned"]) == ("example", rounds)
    assert [stage["name"] for stage in without["privacy"]["stages"]] == ["scale", "evaluate"]
