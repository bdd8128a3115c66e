"""The manual's two nginx set-ups, as they are printed."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from deployment.rig import CHECK_IN, Rig

import hushfed
from hushfed.deployment.tls import self_signed

MANUAL = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
SET_UPS = dict(zip(("stream", "http"), re.findall("```nginx\n(.*?)```", MANUAL, re.S), strict=True))
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
STREAM = NGINX and Path(NGINX).parents[1] / "lib/nginx/modules/ngx_stream_module.so"


@pytest.fixture
def port():
    """Bound and not listening, so that nginx may have it and no other test is given it."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.skipif(not (NGINX and STREAM.exists()), reason="needs nginx and its stream module")
@pytest.mark.parametrize("kind", SET_UPS)
def test_a_run_goes_through_the_proxy(tmp_path, kind, port):
    wide = {"model.hidden": [40_000], "training.rounds": 1}  # Over nginx's usual limit of 1 MB.
    rig = Rig(tmp_path, CHECK_IN | wide)
    site, key = self_signed(tmp_path, "localhost")
    rig.enrol(address=f"127.0.0.1:{port}", authority=str(site) if kind == "http" else None)
    served, text = rig.serve(), SET_UPS[kind]
    scratch = "".join(
        f"{n}_temp_path {n};" for n in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    for printed, here in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "127.0.0.1:8443": rig.address.removeprefix("https://"),
        "/etc/hushfed/site.pem": site,
        "/etc/hushfed/site.key": key,
        "/var/lib/hushfed/run": rig.out,
        "http {": f"http {{ access_log off; {scratch}",
    }.items():
        text = text.replace(printed, str(here))
    alone = f"load_module {STREAM}; daemon off; master_process off; pid pid; events {{}}"
    (tmp_path / "nginx.conf").write_text(alone + text)
    with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            outcomes, _ = rig.finish(served, [rig.join(name) for name in rig.names])
        finally:
            proxy.kill()
    assert hushfed.verify(rig.out, [outcome["receipt"] for outcome in outcomes]).ok
