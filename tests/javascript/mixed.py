"""A run on a table in which some clients are Node processes and the others are Python threads."""

import json
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from deployment.rig import WAIT, Rig, in_thread, weights
from visits import FEATURES, SCHEMA, TARGETS, visits

import hushfed
from hushfed.runs.folder import RunFolder
from hushfed.simulation.api import train_in

PACKAGE = Path(__file__).parents[2] / "clients" / "js"
BASE = {
    "name": "mixed",
    "purpose": "Try two kinds of client",
    "authorization": "Made-up data",
    "seed": 1,
    "data": {"client": "site", "features": FEATURES, "encoding": SCHEMA},
    "training": {"sampling": "check-in", "rounds": 2},
    "deployment": {"pace_seconds": 0.1},
    "run": {"engine": "loop", "threads": 1},
}
CENTRAL = {"privacy.delta": 1e-5, "privacy.noise_multiplier": 0.02}
RANGES = {
    "data.encoding.scale": "ranges",
    "data.encoding.numeric": [],
    "data.encoding.optional": ["income"],
    "data.encoding.ranges": {"year": [1985, 2015], "income": [0, 1e5], "blood": [0, 0.01]},
}


def node(*arguments, status=0, **options):
    done = subprocess.run(
        ["node", *map(str, arguments)], capture_output=True, text=True, timeout=WAIT, **options
    )
    assert done.returncode == status, done.stderr + done.stdout
    return done


class Mixed(Rig):
    """The last client is Python's. `table` has a column `site`, with the clients from 0 on."""

    def __init__(self, root, target, settings, clients=3, table=None, rehearsal=True):
        super().__init__(root, clients=clients, rehearsal=rehearsal)
        self.table = visits(40 * clients, sites=clients) if table is None else table
        self.table.write_csv(root / "all.csv")
        for name in self.names:
            self.table.filter(pl.col("site") == int(name)).write_csv(self.rows(name))
        sizes = {"population.size": clients, "training.cohort": clients}
        of_target = {"data.target": target} | TARGETS.get(target, {})
        self.spec = hushfed.load_spec(BASE, sizes | of_target | settings)

    def rows(self, name):
        return self.root / f"{name}.csv"

    def in_node(self, name, *flags, data=None, status=0):
        _, invitation, _, _, *accept = self.join_command(name)
        command = ["join", invitation, "--data", data or self.rows(name), *accept, "--json", *flags]
        done = node(PACKAGE / "dist" / "cli.js", *command, status=status)
        return done.stderr if status else json.loads(done.stdout)

    def together(self, served=None, but=()):
        """The outcomes in the clients' order."""
        served = served or self.enrol().serve()
        *others, last = self.names
        joined = [in_thread(self.in_node, name) for name in others if name not in but]
        joined.append(self.join(last, self.rows(last)))
        self.finish(served, joined)
        return [one.result(WAIT) for one in joined]

    def simulated(self):
        out = self.root / "simulated"
        train_in(RunFolder(out), hushfed.load_spec(self.spec, {"data.path": self.root / "all.csv"}))
        return out

    def assert_as_simulated(self, outcomes):
        assert [outcome["problem"] for outcome in outcomes] == [None] * len(outcomes)
        simulated = self.simulated()
        if self.spec.task_is_statistics:
            files = (json.loads((f / "statistics.json").read_text()) for f in (self.out, simulated))
            own, expected = map(numbers_in, files)
            assert len(own) > 30 and own == pytest.approx(expected, rel=1e-4, abs=1e-6)
        else:
            np.testing.assert_allclose(weights(self.out), weights(simulated), rtol=1e-5, atol=1e-4)
        assert hushfed.verify(self.out, [outcome["receipt"] for outcome in outcomes]).ok
        return simulated

    def predicted_in_node(self, name, rows):
        script = f"""
            import {{ readFileSync }} from "node:fs";
            import {{ Client }} from "{(PACKAGE / "dist" / "index.js").as_uri()}";
            const [invite, state, rows] = process.argv.slice(1);
            const client = new Client({{ invitation: JSON.parse(readFileSync(invite)), state }});
            console.log(JSON.stringify(await client.predict({{ csv: readFileSync(rows) }})));
        """
        files = self.invitation(name), self.state(name), rows
        return json.loads(node("--input-type=module", "-e", script, *files).stdout)


def numbers_in(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, inner in items for k, v in numbers_in(inner, f"{path}/{key}").items()}
    return {path: value}
