"""Writes `claims`: runs whose ε format 1 overstated. Run it beside a copy of rows.csv."""

import shutil
import signal
from pathlib import Path

import polars as pl
from torch import nn

import hushfed
from hushfed.cli import run

OUT = Path("claims")
ENCODING = {"source": "public", "classes": ["no", "yes"], "ranges": {"hour": [0, 23]}}
SPEC = {
    "name": "made-up",
    "data": {
        "client": "home",
        "target": "busy",
        "task": "classification",
        "features": ["hour"],
        "encoding": ENCODING,
    },
    "population": {"size": 40},
    "training": {"rounds": 8},
    "aggregation": {"clip": 1.0},
    "privacy": {"epsilon": 1.0, "delta": 1e-5},
}


def train(name, settings, stop=None, resume=False, model=None, kill=False):
    def on_round(line):
        if line["round"] == stop:
            signal.raise_signal(signal.SIGINT)
            if kill:  # The second one stops it at once.
                signal.raise_signal(signal.SIGINT)

    data = hushfed.Federation.from_frame(pl.read_csv("rows.csv"))
    try:
        spec = hushfed.load_spec(SPEC, settings)
        hushfed.simulate(spec, model, data, out=OUT / name, resume=resume, on_round=on_round)
    except KeyboardInterrupt:
        assert stop


if __name__ == "__main__":
    stated = {"privacy.epsilon": None, "privacy.noise_multiplier": 5.0}
    for name, settings in {"cut-calibrated": {}, "cut-stated": stated}.items():
        train(name, settings, stop=2)
        train(name, settings | {"training.rounds": 2}, resume=True)
    train("dp-sgd", {"privacy.unit": "example", "training.batch_size": 1}, stop=2)
    train("held-out", {"data.holdout": 0.2, "population.size": 32})
    run(["publish", str(OUT / "held-out"), "--out", str(OUT / "held-out-copy")])
    train("sound", {}, model=nn.Linear(1, 2))
    train("frozen", {}, model=nn.Sequential(nn.Linear(1, 2).requires_grad_(False), nn.Linear(2, 2)))
    for name, cap in {"roomy": "8", "full": "2.65"}.items():
        ledger = OUT / f"{name}.sqlite"
        run(["budget", "create", str(ledger), "--epsilon", cap, "--delta", "1e-5"])
        train(name, stated | {"privacy.ledger": ledger, "training.rounds": 10})
        shutil.rmtree(OUT / name)
    for report in OUT.glob("*/report.html"):
        report.unlink()
    shutil.rmtree(OUT / "held-out")
