import runpy
import shutil
from pathlib import Path

import hushfed

EXAMPLE = Path(__file__).parents[2] / "examples/hospitals"


def test_the_example_is_planned_as_it_will_be_served(tmp_path, public_data):
    split = runpy.run_path(str(EXAMPLE / "run.py"))["split"]
    sites = split(public_data("heart_disease_4_hospitals.csv"), tmp_path)
    rows = [len((tmp_path / f"sites/{site}.csv").read_text().splitlines()) - 1 for site in sites]
    assert rows == [303, 294, 123, 200]
    spec = shutil.copy(EXAMPLE / "hospitals.toml", tmp_path)
    noise = {"privacy.noise_multiplier": 2.4}  # Calibration is slow.
    with_data = hushfed.plan(hushfed.load_spec(spec, noise)).summary
    without = hushfed.plan(hushfed.load_spec(spec, noise | {"data.path": None})).summary
    assert with_data["privacy"] == without["privacy"]
    assert (without["privacy"]["unit"], without["rounds"]["planned"]) == ("example", 15)
