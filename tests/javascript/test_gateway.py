"""The command for gateways, the helper, and the package as npm installs it."""

import gzip
import json
import shutil
import subprocess
from contextlib import closing

import numpy as np
import pytest
from deployment.processes import helping
from deployment.rig import CHECK_IN, WAIT, Rig, weights
from javascript.mixed import CENTRAL, PACKAGE, RANGES, Mixed, node

import hushfed
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.tls import self_signed

HELPED = {"secure_aggregation.protocol": "helper", "model.kind": "linear"}
CLIPPED = CENTRAL | {"aggregation.clip": 0.1}
WITH_HELPER = {
    "its noise": CLIPPED
    | {"privacy.trust": "distributed", "privacy.noise": "blt", "scaling.rounds": 1},
    "masks alone": RANGES | CENTRAL | {"aggregation.clip": "adaptive"},
    "no privacy": RANGES,
}
APP = """
import { readFileSync } from "node:fs";
import { Client, type Outcome } from "hushfed";

const [invitation, rows] = [2, 3].map((at) => JSON.parse(readFileSync(process.argv[at], "utf8")));
const options = { invitation, state: "state", limits: { acceptRehearsal: true } };
const client = new Client({ ...options, data: () => rows, consent: (offer) => offer.answers < 3 });
const outcome: Outcome = await client.run();
console.log(JSON.stringify({ ...outcome, receipt: "state/receipt.json" }));
// @ts-expect-error Under Node, `state` is needed.
export const wrong = () => new Client({ invitation });
"""


@pytest.mark.parametrize("name", WITH_HELPER)
def test_a_run_with_a_helper_is_its_simulation_and_verifies(tmp_path, name):
    rig = Mixed(tmp_path, "level", HELPED | WITH_HELPER[name])
    with helping(rig):
        outcomes = rig.together()
    rig.assert_as_simulated(outcomes)
    own, spent = outcomes[0], outcomes[-1]["epsilon_spent"]
    assert own["epsilon_spent"] == (spent and pytest.approx(spent, rel=1e-3))


def test_a_gateway_wakes_once_for_each_round(tmp_path):
    rig = Rig(tmp_path, CHECK_IN | {"model.kind": "linear", "training.cohort": 1}, clients=1)
    served, command = rig.enrol().serve(), [PACKAGE / "dist" / "cli.js", *rig.join_command("0")]
    assert rig.address
    assert "no privacy guarantee" in node(*command, "--max-epsilon", 9, status=2).stderr
    visits = [json.loads(node(*command, "--once", "--json").stdout) for _ in range(3)]
    assert [(visit["rounds"], visit["reason"]) for visit in visits] == [
        (n, "counted") for n in (1, 2, 3)
    ]
    assert visits[0]["come_back_seconds"] > 0
    served.result(WAIT)
    assert json.loads(node(*command, "--once", "--json").stdout)["stopped"] == "finished"
    assert weights(rig.out) == pytest.approx(weights(rig.simulated()), abs=1e-5)


def test_work_without_end_is_stopped_at_the_fixed_time_and_is_answered_for(tmp_path):
    endless = {"model.kind": "linear", "training.local_epochs": 10_000, "training.rounds": 1}
    quiet = {"privacy.trust": "local", "privacy.noise_multiplier": 1e-3, "training.cohort": 1}
    rig = Rig(tmp_path, CHECK_IN | CLIPPED | endless | quiet, 1, [100_000], rehearsal=False)
    served, command = rig.enrol().serve(), [PACKAGE / "dist" / "cli.js", *rig.join_command("0")]
    outcome = json.loads(node(*command, "--answer-seconds", 0.5, "--json").stdout)
    assert "took over 0.5 seconds" in outcome["problem"] and outcome["rounds"] == 1
    assert served.result(WAIT).rounds.completed == 1


def test_a_file_is_unpacked_on_the_thread_that_can_be_stopped(tmp_path):
    one = {"model.kind": "linear", "training.rounds": 1, "training.cohort": 1}
    rig = Rig(tmp_path, CHECK_IN | CLIPPED | one | {"privacy.trust": "local"}, 1, rehearsal=False)
    np.savez_compressed(tmp_path / "0.npz", **dict(np.load(tmp_path / "0.npz")))
    # A worker has its own copy of the module.
    (guard := tmp_path / "guard.cjs").write_text(
        'if (require("node:worker_threads").isMainThread)'
        ' require("node:zlib").inflateRawSync = () => process.exit(9);'
    )
    served, command = rig.enrol().serve(), [PACKAGE / "dist" / "cli.js", *rig.join_command("0")]
    outcome = json.loads(node("--require", guard, *command, "--json").stdout)
    assert (outcome["problem"], served.result(WAIT).rounds.completed) == (None, 1)


def test_another_certificate_and_a_lost_state_are_refused(tmp_path):
    rig = Rig(tmp_path, CHECK_IN | {"model.kind": "linear", "training.cohort": 1}, clients=1)
    served, command = rig.enrol().serve(), [PACKAGE / "dist" / "cli.js", *rig.join_command("0")]
    assert rig.address and node(*command, "--once")
    assert "coordinator refused" in node(*command, "--state", tmp_path / "lost", status=1).stderr
    invitation = json.loads(text := rig.invitation("0").read_text())
    other = {"certificate": self_signed(tmp_path, "other")[0].read_text()}
    rig.invitation("0").write_text(json.dumps(invitation | other))
    assert "certificate is not the one" in node(*command, status=2).stderr
    rig.invitation("0").write_text(text)
    node(*command)
    assert hushfed.verify(rig.out, [rig.state("0") / "receipt.json"]).ok and served.result(WAIT)


def test_a_withdrawal_reaches_the_roster(tmp_path):
    rig = Rig(tmp_path, CHECK_IN | {"model.kind": "linear", "training.cohort": 1}, clients=2)
    served, command = rig.enrol().serve(), [PACKAGE / "dist" / "cli.js", *rig.join_command("0")]
    assert rig.address and node(*command, "--once")
    assert "does not undo" in node(*command, "--withdraw").stdout
    outcome = json.loads(node(*command, "--json").stdout)
    assert (outcome["stopped"], outcome["rounds"]) == ("withdrawn", 1)
    rig.finish(served, [rig.join("1")])
    with closing(Registry(rig.out)) as registry:
        assert [m.client for m in registry.members() if m.status == "withdrawn"] == ["0"]


def test_the_tarball_trains_a_network_in_a_fresh_project(tmp_path):
    def npm(*arguments):
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
        return subprocess.check_output(["npm", *arguments, *quiet], cwd=project, text=True).strip()

    (project := tmp_path / "app").mkdir()
    (project / "package.json").write_text('{"type": "module"}')
    npm("install", "--offline", npm("pack", PACKAGE))
    (project / "app.ts").write_text(APP)
    shutil.copytree(PACKAGE / "node_modules" / "@types", project / "types")
    strict = ["--strict", "--module", "nodenext", "--typeRoots", "types", "--types", "node"]
    node(
        PACKAGE / "node_modules" / ".bin" / "tsc", *strict, "--skipLibCheck", "app.ts", cwd=project
    )

    rig = Mixed(tmp_path, "level", RANGES | {"model.hidden": [4]}, clients=1)
    (project / "rows.json").write_text(json.dumps(rig.table.to_dicts()))
    served = rig.enrol().serve()
    outcome = json.loads(node("app.js", rig.invitation("0"), "rows.json", cwd=project).stdout)
    served.result(WAIT)
    rig.assert_as_simulated([outcome | {"receipt": project / outcome["receipt"]}])
    assert "--once" in node(project / "node_modules" / ".bin" / "hushfed-js", "--help").stdout


def test_what_a_browser_loads_without_the_runtime_is_small():
    files = (PACKAGE / "dist" / "browser" / name for name in ("index.js", "worker.js"))
    assert sum(len(gzip.compress(file.read_bytes())) for file in files) < 150_000
