"""Real runs on Ray, each in a network namespace that has only loopback."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

pytest.importorskip("ray", reason="the `ray` extra is not installed")

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from benchmarks.isolation import on_loopback_only, quiet_variables, why_no_isolation  # noqa: E402

CALLS = "trace=connect,bind,sendto,sendmsg,sendmmsg"
STRACE = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "-e", CALLS, "-o", "trace"]
# A name that /etc/hosts lacks, so that looking it up would show as a DNS query.
RENAMED = ["unshare", "--uts", "sh", "-c", 'hostname unlisted && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def _needs_a_namespace():
    if reason := why_no_isolation():
        pytest.skip(f"Ray is only started in a network namespace; {reason}")


def play(scene, folder, variables, wrapper=()):
    command = [*wrapper, sys.executable, Path(__file__).with_name("cluster_scenes.py"), scene]
    path = os.pathsep.join(str(ROOT / name) for name in ("src", "tests", "."))
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = psutil.Popen(
            on_loopback_only(command),
            cwd=folder,
            env=os.environ | variables | {"PYTHONPATH": path},
            stdout=out,
            stderr=err,
        )
    try:
        status = process.wait(600)
    finally:
        with suppress(psutil.NoSuchProcess):
            for started in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    started.kill()
    assert status == 0, (folder / "err").read_text()[-3000:]
    return json.loads((folder / "out").read_text())


def play_privately(scene, folder, wrapper=()):
    with tempfile.TemporaryDirectory() as home:
        return play(scene, folder, {"HOME": home, "TMPDIR": home}, wrapper)


def can_trace(folder):
    trial = on_loopback_only([*RENAMED, *STRACE, "true"])
    return shutil.which("strace") and not subprocess.run(trial, cwd=folder).returncode


def assert_same_run(found, local):
    assert "error" not in found
    assert found["weights"] == pytest.approx(local["weights"], abs=1e-5)
    assert (found["counts"], found["epsilon"]) == (local["counts"], local["epsilon"])


def test_a_private_ray_gives_the_local_result_and_keeps_to_itself(tmp_path):
    traced = can_trace(tmp_path)
    facts = play_privately("private", tmp_path, [*RENAMED, *STRACE] if traced else ())

    assert_same_run(facts["ray"], facts["local"])
    assert facts["after"] == facts["before"]
    assert facts["after"]["others"] == []
    if not traced:
        pytest.skip("the run was right, but without strace its addresses are unchecked")

    # A call shows in the trace whether or not the namespace lets it succeed.
    trace = (tmp_path / "trace").read_text()
    ends = re.findall(r'sa_family=AF_INET6?, sin6?_port=htons\((\d+)\)[^"]*"([^"]+)"', trace)
    assert len(ends) == trace.count("sa_family=AF_INET") > 20
    assert "sockets/raylet" in trace
    hosts = {ipaddress.ip_address(host.removeprefix("::ffff:")) for _, host in ends}
    assert all(host.is_loopback for host in hosts), hosts
    assert not {53, facts["decoy"]} & {int(port) for port, _ in ends}
    assert "systemd/resolve" not in trace


def test_the_guides_commands(tmp_path):
    summary = play_privately("guide", tmp_path)
    assert summary["rounds"]["completed"] == 5
    assert 'backend = "ray"' in (tmp_path / "runs/ray/spec.toml").read_text()


def test_two_nodes_give_the_local_result_whatever_is_lost(tmp_path):
    with quiet_variables() as variables:
        # A dead node is noticed sooner, and the second node needs the first one's token.
        settings = {"RAY_health_check_period_ms": "500", "RAY_AUTH_TOKEN": "test-token"}
        facts = play("cluster", tmp_path, variables | settings)

    for loss in ("worker-killed", "node-killed"):
        assert facts[loss]["unused"] == []
        assert_same_run(facts[loss], facts["local"])
    assert "A Ray worker was lost" in (tmp_path / "err").read_text()
    assert facts["left-running"] and facts["disconnected"]

    assert "ValueError: a fault in the model" in facts["raised"]["error"]
    assert re.match(
        r"Round 1 lost a Ray worker 2 times.* resume=True\.$", facts["gave-up"]["error"]
    )
    assert_same_run(facts["resumed"], facts["local"])

    # The benchmark that stands in for the workers still fits them.
    parts, weights = facts["benchmark"], 65 * 64 + 65 * 10
    assert (parts["parameter_bytes"], parts["sum_bytes"]) == (4 * weights, 8 * weights)


def test_a_bad_address_is_refused_before_a_folder_is_made(tmp_path):
    with quiet_variables() as variables:
        facts = play("refused", tmp_path, variables | {"RAY_py_gcs_connect_timeout_s": "1"})

    for case in ("closed", "not-ray", "auto"):
        assert facts[case]["error"].startswith("Cannot join a Ray cluster at")
    assert "HOST:PORT" in facts["client"]["error"]
    assert not any((tmp_path / case).exists() for case in facts)
