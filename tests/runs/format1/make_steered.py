"""Writes `steered`: rehearsals that were stopped with a mechanism's state in the checkpoint."""

import json
import shutil
import signal
from pathlib import Path

import polars as pl
from safetensors.numpy import load_file

import hushfed

OUT = Path("steered")
ENCODING = {"source": "public", "classes": ["no", "yes"], "ranges": {"hour": [0, 23]}}
SPEC = {
    "seed": 1,
    "data": {
        "client": "home",
        "target": "busy",
        "task": "classification",
        "features": ["hour"],
        "encoding": ENCODING,
    },
    "training": {"rounds": 9, "cohort": 10, "lr": 0.5},
    "server": {"momentum": 0.5},
    "aggregation": {"clip": 1.0},
    "privacy": {"noise_multiplier": 1.5, "delta": 1e-5},
}
CASES = {
    "controller": {
        "aggregation.clip": "adaptive",
        "controller.max_cohort": 30,
        "privacy.epsilon": 20.0,
    },
    "blt": {
        "privacy.noise": "blt",
        "privacy.min_separation": 2,
        "data.holdout": 0.4,
        "data.holdout_by": "rows",
        "evaluation.window": 9,
    },
}


def stop(line):
    if line["round"] == 5:
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    expected, data = {}, hushfed.Federation.from_frame(pl.read_csv("rows.csv"))
    for name, settings in CASES.items():
        spec, whole = hushfed.load_spec(SPEC, settings), OUT / "whole"
        summary = hushfed.simulate(spec, data=data, out=whole).summary
        tensors = load_file(whole / "model.safetensors")
        expected[name] = {
            "weights": {key: tensor.ravel().tolist() for key, tensor in tensors.items()},
            "client_quality": summary.get("client_quality"),
            "epsilon": summary["privacy"]["epsilon"],
        }
        shutil.rmtree(whole)
        try:
            hushfed.simulate(spec, data=data, out=OUT / name, on_round=stop)
        except KeyboardInterrupt:
            (OUT / name / "report.html").unlink(missing_ok=True)
    (OUT / "expected.json").write_text(json.dumps(expected) + "\n")
