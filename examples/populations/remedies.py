"""The figures of README.md: python examples/populations/remedies.py FINDING FOLDER

FOLDER has mnist.npz (LeCun, Cortes and Burges), mnist_writers.npz (the writer of each image, from
Yadav and Bottou's QMNIST, as `writer_train`) and solar_17_homes_hourly.parquet (the CityLearn
Challenge 2022 homes, as `household`, `timestamp`, `aggregate` and `pv`).

With --validate the test rows are left unread, and some of the training rows stand in for them.
Settings are chosen that way.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import hushfed
from hushfed.spec.loading import parse_overrides

MNIST = {
    "seed": 0,
    "data": {"partition": {"scheme": "iid", "clients": 100}},
    "model": {"hidden": [32]},
    "training": {"rounds": 20, "batch_size": 30, "lr": 0.3},
    "run": {"threads": 1, "evaluate_every": 1000},
}
SHARDS = {"data.partition.scheme": "shards"}
RULES = {
    "mean": {},
    "median": {"aggregation.rule": "median"},
    "trimmed mean": {"aggregation.rule": "trimmed_mean", "aggregation.trim": 0.2},
}
ATTACKS = {
    "none": {},
    "huge": {"hostile.attack": "huge"},
    "flipped sign, ten times": {"hostile.attack": "flipped_sign", "hostile.scale": 10},
    "flipped labels": {"hostile.attack": "flipped_labels"},
}
LARGER = {
    "model.hidden": [100],
    "training.rounds": 150,
    "training.cohort": 10,
    "training.sampling": "fixed",
}
CODECS = {
    "none": {},
    "1 bit": {"compression.bits": 1},
    "top 5%, 4 bits": {"compression": {"top_k": 0.05, "bits": 4}},
    "top 1%, 4 bits": {"compression": {"top_k": 0.01, "bits": 4}},
    "top 1%, 4 bits, no feedback": {
        "compression": {"top_k": 0.01, "bits": 4, "error_feedback": False}
    },
}
OWN_ROWS = {"holdout": 0.2, "holdout_by": "time", "time": "time"}
WRITERS = {
    "seed": 0,
    "data": OWN_ROWS,
    "model": {"hidden": [32]},
    "training": {"rounds": 100, "cohort": 50, "sampling": "fixed", "batch_size": 10, "lr": 0.1},
    "server": {"momentum": 0.9},
    "personalisation": {"epochs": 10, "lr": 0.05, "alone_epochs": 60},
    "run": MNIST["run"],
}
HOMES = {
    "seed": 0,
    "data": OWN_ROWS | {"task": "regression"},
    "model": {"hidden": [32, 32]},
    "training": {"rounds": 20, "batch_size": 64, "lr": 0.1},
    "personalisation": {"epochs": 5, "lr": 0.02},
    "run": MNIST["run"],
}


@dataclass(frozen=True)
class Study:
    folder: Path
    validate: bool
    overrides: dict

    def run(self, spec, settings, data):
        return hushfed.simulate(hushfed.load_spec(spec, settings | self.overrides), data=data)

    def digits(self):
        file = np.load(self.folder / "mnist.npz")
        x, y = file["x_train"], file["y_train"]
        if self.validate:
            return hushfed.Federation.from_tensors(
                x[:50_000], y[:50_000], test=(x[50_000:], y[50_000:])
            )
        return hushfed.Federation.from_tensors(x, y, test=(file["x_test"], file["y_test"]))

    def before_the_test(self, frame, client):
        """Under --validate, the rows without each client's last fifth."""
        early = pl.col("time").rank("ordinal").over(client) <= (0.8 * pl.len().over(client)) - 1
        return frame.filter(early) if self.validate else frame

    def writers(self):
        file = np.load(self.folder / "mnist.npz")
        writer = np.load(self.folder / "mnist_writers.npz")["writer_train"]
        order = np.random.default_rng(0).permutation(len(writer))
        rows = pl.DataFrame({"writer": writer, "time": order}).with_row_index()
        kept = self.before_the_test(rows, "writer")["index"].to_numpy()
        x, y = file["x_train"][kept], file["y_train"][kept]
        return hushfed.Federation.from_tensors(x, y, writer[kept], time=order[kept])

    def homes(self):
        """A home's solar output from its net load, the hour and the month."""
        frame = pl.read_parquet(self.folder / "solar_17_homes_hourly.parquet")
        time = pl.col("timestamp")
        frame = frame.select(
            "household", "aggregate", "pv", time=time, hour=time.dt.hour(), month=time.dt.month()
        )
        frame = self.before_the_test(frame, "household")
        return hushfed.Federation.from_frame(frame, client="household", target="pv")


def accuracy(study, settings, data):
    try:
        return f"{study.run(MNIST, settings, data).summary['quality']['accuracy']:.1%}"
    except hushfed.RunError:
        return "diverged"


def line(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def hostile(study):
    data = study.digits()
    line("clients", "attack", *RULES)
    for clients, partition in (("IID", {}), ("shards", SHARDS)):
        for name, attack in ATTACKS.items():
            found = (accuracy(study, partition | attack | rule, data) for rule in RULES.values())
            line(clients, name, *found)


def compression(study):
    data = study.digits()
    line("compression", "bytes up", "accuracy")
    for name, codec in CODECS.items():
        summary = study.run(MNIST, LARGER | codec, data).summary
        line(name, f"{summary['cost']['bytes_up']:,}", f"{summary['quality']['accuracy']:.2%}")


def gossip(study):
    data = study.digits()
    fedavg = study.run(MNIST, {}, data)
    line("graph", "mean model", "own models", "bytes sent", "largest difference from FedAvg")
    line("FedAvg", f"{fedavg.summary['quality']['accuracy']:.2%}")
    for graph in ("complete", "random", "ring"):
        result = study.run(MNIST, {"gossip.graph": graph}, data)
        summary, pairs = (
            result.summary,
            zip(*(r.model.parameters() for r in (result, fedavg)), strict=True),
        )
        qualities = summary["quality"], summary["remedies"]["gossip"]["node_quality"]
        line(
            graph,
            *(f"{quality['accuracy']:.2%}" for quality in qualities),
            f"{summary['cost']['bytes_up']:,}",
            f"{max((one - other).abs().max().item() for one, other in pairs):.1e}",
        )


def personalised(study, spec, data):
    for name, settings in (
        ("fine-tuning", {}),
        ("own last layer", {"personalisation.layers": [-1]}),
    ):
        figures = study.run(spec, settings, data).summary["remedies"]["personalisation"]
        for measure in ("loss", "accuracy" if "accuracy" in figures else "mae"):
            line(name, measure, *(f"{key} {value:.4g}" for key, value in figures[measure].items()))


def writers(study):
    personalised(study, WRITERS, study.writers())


def homes(study):
    personalised(study, HOMES, study.homes())


FINDINGS = {f.__name__: f for f in (hostile, compression, gossip, writers, homes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finding", choices=FINDINGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    FINDINGS[given.finding](Study(given.folder, given.validate, parse_overrides(given.set)))
