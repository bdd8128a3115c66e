"""What the population model adds to tiny-clients: `python -m benchmarks.population`.

The cases take turns, round by round, in CPU time. Each round is the product's own, without the
ledger and the checkpoint, so a whole run's share is smaller.
"""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import hushfed
from benchmarks.machine import cpu_model
from benchmarks.workloads import WORKLOADS
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.simulation.runner import open_fleet
from hushfed.simulation.setup import set_up
from hushfed.simulation.unrecorded import next_state

ROUNDS = 500
WORKLOAD = WORKLOADS["tiny-clients"]
# Every part of the model is at work, and turns almost nobody away: that would save training.
NEARLY = 1 - 1e-6
DEVICE = {
    **dict.fromkeys(("availability", "charging", "unmetered"), (NEARLY,) * 24),
    **dict.fromkeys(("dropout_download", "dropout_training", "dropout_upload"), 1 - NEARLY),
    **dict.fromkeys(("download_mbps", "upload_mbps", "compute_watts", "radio_watts"), 5.0),
    "battery": [0.5, 1.0],
    "battery_wh": 15.0,
    "spread": 0.3,
}
MODEL = {
    "deadline": 600,
    "interval": 600,
    "require": ["charging", "unmetered"],
    "min_battery": 0.5,
    "devices": {
        "all": DEVICE,
        **{f"speed {n}": {"share": 0.25, "examples_per_second": n} for n in (2, 5, 20, 50)},
    },
}


def main() -> None:
    with TemporaryDirectory() as path, ExitStack() as stack:
        folder = Path(path)
        WORKLOAD.write_data(folder / "data.npz")
        WORKLOAD.write_spec(folder / "spec.toml", folder / "data.npz", run={"threads": 1})
        client, hour = np.divmod(np.arange(WORKLOAD.population * 24), 24)
        trace = {"client": client, "hour": hour, "availability": NEARLY, "battery": 0.8}
        pl.DataFrame(trace).write_parquet(folder / "trace.parquet")
        models = {
            "no model": {},
            "by segment": MODEL,
            "with a trace": MODEL | {"trace": folder / "trace.parquet"},
        }
        stack.enter_context(own_torch_settings())
        cases = []
        for model in models.values():
            spec = hushfed.load_spec(folder / "spec.toml", {"seed": 0, "population": model})
            setup = set_up(spec, None, None)
            fleet = stack.enter_context(open_fleet(setup, setup.plan))
            cases.append(partial(next_state, setup, fleet))
        states = [setup.first_state(fleet.roster)] * len(cases)
        seconds, generator = np.empty((ROUNDS, len(cases))), np.random.default_rng(0)
        for number in range(ROUNDS):
            for case in generator.permutation(len(cases)):
                started = time.process_time()
                states[case] = cases[case](states[case])
                seconds[number, case] = time.process_time() - started
    print(f"{cpu_model()}; one thread; a round takes {1000 * np.median(seconds[:, 0]):.1f} ms")
    for name, added in zip(list(models)[1:], seconds.T[1:] / seconds[:, 0] - 1, strict=True):
        low, median, high = np.quantile(added, [0.25, 0.5, 0.75])
        print(f"{name}: {median:+.1%} (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    main()
