"""A run of a few milliseconds, and what its folder holds, read without hushfed's own readers."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.numpy
from scipy.optimize import brentq
from scipy.stats import norm
from toys import blobs

import hushfed
from hushfed.runs.folder import RunFolder
from hushfed.runs.stored_spec import spec_hash
from hushfed.simulation.api import train_in
from hushfed.spec.loading import dump_spec

SPEC = {
    "seed": 7,
    "training": {"rounds": 3, "cohort": 4, "batch_size": 2},
    "server": {"momentum": 0.5},
    "aggregation": {"clip": 1.0},
    "privacy": {"delta": 1e-5, "noise_multiplier": 1.0},
    "run": {"engine": "loop", "threads": 1},
}
UNSEEDED = {"seed": None}
# One Gaussian with μ² = rounds / 25. Ten rounds cost ε = 2.59, and eleven 2.74.
PLAIN = UNSEEDED | {"training.sampling": "all", "privacy.noise_multiplier": 5.0}


def train(out, settings=None, resume=False, observe=None, clients=10, data_seed=0):
    """All that `simulate` does but the report, which would take most of the time."""
    data = hushfed.Federation.from_tensors(**blobs(clients, rows=3, seed=data_seed))
    spec = hushfed.load_spec(SPEC, settings)
    train_in(RunFolder(out), spec, None, data, resume=resume, observe=observe)
    return summary(out)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def weights(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "ledger.sqlite", isolation_level=None)) as ledger:
        return ledger.execute(statement, values).fetchall()


def charges(folder):
    """Counted in a copy, which leaves a killed writer's files for the product to recover."""
    with TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "run"))
        if not sql(copy, "SELECT 1 FROM sqlite_master"):
            return 0
        bodies = sql(copy, "SELECT body FROM entries")
    return sum(json.loads(body)["type"] == "charged" for (body,) in bodies)


def gaussian_epsilon(mu_squared, delta=1e-5):
    """The closed form for one Gaussian release (Balle and Wang)."""
    mu = mu_squared**0.5

    def surplus(e):
        return norm.cdf(mu / 2 - e / mu) - np.exp(e) * norm.cdf(-mu / 2 - e / mu) - delta

    return brentq(surplus, 0, 200)


def filter_epsilon(mu_squared, order, delta=1e-5):
    """The same by its Rényi divergence at one order, with a tenth of δ set aside."""
    return (
        order * mu_squared / 2 + np.log(1 - 1 / order) - np.log(0.9 * delta * order) / (order - 1)
    )


def spec_file(folder, settings=None, clients=10):
    """The small run as files, for the command line."""
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", **blobs(clients, rows=3))
    spec = hushfed.load_spec(SPEC, {"data.path": str(folder / "data.npz")} | (settings or {}))
    (folder / "spec.toml").write_text(dump_spec(spec))
    return folder / "spec.toml"


def edit(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def write_audit(run, lower_bound=0.0, **fields):
    canaries = {"claimed": 1.0, "rounds": 2, "estimate": 0.1, "lower_bound": lower_bound}
    canaries |= {"ceiling": 9.0, "canaries": 99, "controls": 99}
    audit = {
        "format": 1,
        "name": "run",
        "spec_hash": spec_hash((run / "spec.toml").read_bytes()),
        "rounds": 2,
        "effort": 1.0,
        "verdict": "degraded",
        "control": "passed",
        "control_score": 1.0,
        "own": {},
        "findings": ["The finding."],
        "notes": [],
        "results": [],
        "release": {"canaries": canaries, "membership": None, "differencing": [], "notes": []},
    }
    (run / "audit.json").write_text(json.dumps(audit | fields))
