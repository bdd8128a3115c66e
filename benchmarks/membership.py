"""Tries to tell from a final model whether the first person of the demo's table took part.

    python -m benchmarks.membership [--runs 60]

It exits with 1 if the attack does better than ε allows.
"""

import argparse
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch
from scipy.stats import beta

import hushfed
from hushfed.coordination.setup import LocalSetup
from hushfed.runs.folder import RunFolder
from hushfed.simulation.runner import run_simulation
from hushfed.simulation.setup import set_up
from hushfed.spec.schema import Spec

CONFIDENCE = 0.95
# The same clip and divisor as under [privacy], with next to no noise.
NOISELESS = {"seed": 0, "privacy.epsilon": None, "privacy.noise_multiplier": 0.001}


def weights(setup: LocalSetup) -> np.ndarray:
    """Of one whole run, on fresh noise. The data is loaded, and the noise calibrated, only once."""
    with TemporaryDirectory() as folder:
        model, _ = run_simulation(setup, RunFolder(Path(folder)), False, None)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().double().numpy()


def epsilon_shown(missed: int, false_alarms: int, runs: int, delta: float) -> float:
    """The least ε that allows these errors, from the upper Clopper-Pearson limit of each rate."""
    one, other = (
        beta.ppf((1 + CONFIDENCE) / 2, errors + 1, runs - errors) if errors < runs else 1.0
        for errors in (missed, false_alarms)
    )
    return math.log(max((1 - delta - one) / other, (1 - delta - other) / one, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=60, help="on each of the two tables")
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    present = hushfed.load_spec(Path(__file__).with_suffix(".toml"))
    assert present.privacy and present.privacy.epsilon and present.data.path
    with TemporaryDirectory() as folder:
        table = pl.read_csv(present.data.path, infer_schema=False)
        table.filter(pl.col("person") != table["person"][0]).write_csv(f"{folder}/fewer.csv")
        absent = hushfed.load_spec(present, {"data.path": f"{folder}/fewer.csv"})

        # The rule is fixed before any run that it judges.
        near, far = (
            weights(set_up(hushfed.load_spec(spec, NOISELESS), None, None))
            for spec in (present, absent)
        )

        def judged_present(spec: Spec) -> int:
            setup, middle = set_up(spec, None, None), (near + far) / 2
            return sum(bool((weights(setup) - middle) @ (near - far) > 0) for _ in range(runs))

        found, alarms = judged_present(present), judged_present(absent)
    shown = epsilon_shown(runs - found, alarms, runs, present.privacy.delta)
    print(f"Without noise the two models lie {np.linalg.norm(near - far):.2g} apart.")
    print(f"Judged present: {found} of {runs} runs with the person, {alarms} of {runs} without.")
    print(f"That shows ε ≥ {shown:.2f}, where the claim is {present.privacy.epsilon:g}.")
    sys.exit(shown > present.privacy.epsilon)


if __name__ == "__main__":
    main()
