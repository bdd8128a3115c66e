"""Writes what lies beside this file. The data is given as a frame, so no path is stored."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import polars as pl
import torch

import hushfed
from hushfed.data.own_rows import load_own

HERE = Path(__file__).parent
RUNS = {"clients": {}, "rows": {"data.holdout_by": "rows"}}


def interrupt(line):
    if line["round"] == 2:
        os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    data = hushfed.Federation.from_frame(pl.read_csv(HERE / "rows.csv", infer_schema=False))
    expected = {}
    for name, settings in RUNS.items():
        spec = hushfed.load_spec(HERE / "spec.toml", settings | {"data.path": None})
        unbroken = hushfed.simulate(spec, data=data).model.parameters()
        expected[name] = torch.nn.utils.parameters_to_vector(unbroken).tolist()
        with suppress(KeyboardInterrupt):
            hushfed.simulate(spec, data=data, out=HERE / name, on_round=interrupt)
        (HERE / name / "report.html").unlink()
    alone = hushfed.Federation.from_frame(pl.read_csv(HERE / "rows.csv").filter(home="h3"))
    expected["own test rows"] = load_own(spec, alone, "h3").test.x[:, 1].tolist()
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
