"""The client in real Chromium, on a page of another origin than the coordinator's."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest
from deployment.rig import WAIT
from javascript.mixed import CENTRAL, PACKAGE, RANGES, Mixed
from javascript.networks import NETWORKS, OnNetwork

import hushfed
from hushfed.deployment.protocol import wire

START = """async ({ invitation, csv, method }) => {
    const { Client } = await import("/index.js");
    window.client = new Client({
        invitation,
        data: () => ({ csv }),
        consent: () => true,
        limits: { acceptRehearsal: true },
        answerSeconds: 1,
        onProgress: ({ step }) => console.log(step),
    });
    window.outcome = client[method]().catch((error) => error.message);
}"""
TABLES = {
    "statistics": (None, {"scaling.rounds": 1}),
    "trees": ("cost", CENTRAL | {"model.kind": "trees", "scaling.rounds": 1}),
}


@pytest.fixture
def site():
    handler = partial(SimpleHTTPRequestHandler, directory=PACKAGE / "dist" / "browser")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def tabs(browser):
    """It takes the coordinator's own certificate for an authority's."""
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(1000 * WAIT)
        yield context


def opened(tabs, site):
    page = tabs.new_page()
    page.goto(site)
    return page


def start(page, rig, method):
    invitation = json.loads(rig.invitation("0").read_text()) | {"address": rig.address}
    page.evaluate(
        START, {"invitation": invitation, "csv": rig.rows("0").read_text(), "method": method}
    )
    return page


def with_receipt(page, rig):
    outcome = page.evaluate("outcome")
    assert isinstance(outcome, dict) and outcome["stopped"] == "finished", outcome
    (file := rig.root / "receipt.json").write_text(json.dumps(page.evaluate("client.receipt()")))
    return outcome | {"receipt": file}


@pytest.mark.parametrize("name", [*TABLES, *NETWORKS])
def test_chromium_node_and_python_together_give_the_simulation(tmp_path, tabs, site, name):
    allowed, requests = {"deployment.origins": [site]}, []
    if name in TABLES:
        rig = Mixed(tmp_path, TABLES[name][0], TABLES[name][1] | allowed)
    else:
        rig = OnNetwork(tmp_path, name, 3, allowed)
    tabs.on("request", lambda request: requests.append(request.url))
    served = rig.enrol().serve()
    page = start(opened(tabs, site), rig, "run")
    outcomes = [*rig.together(served, but=["0"]), with_receipt(page, rig)]
    (rig.assert_as_simulated if name in TABLES else rig.assert_trained_as_simulated)(outcomes)
    assert all(url.startswith((f"{site}/", f"{rig.address}/")) for url in requests)
    assert any(url.endswith(".wasm") for url in requests) == (name in NETWORKS)


def test_closing_the_tab_loses_no_charge_and_two_tabs_answer_once(tmp_path, tabs, site):
    local = CENTRAL | {"privacy.trust": "local", "aggregation.clip": 0.1, "seed": None}
    settings = RANGES | local | {"model.kind": "linear", "deployment.origins": [site]}
    rig = Mixed(tmp_path, "stay", settings, clients=1, rehearsal=False)
    served, answers = rig.enrol().serve(stay=(stop := Event())), []

    def lose_the_first_answer(route):
        body = route.request.post_data_buffer or b""
        is_answer = b'"type":"answer"' in body[: wire.MOST_HEADER]
        answers.extend([body] * is_answer)
        route.abort() if is_answer and losing else route.continue_()

    losing = True
    tabs.route("**/exchange", lose_the_first_answer)
    for step in ("preparing", "checking-in", "working", "sending"):
        page = opened(tabs, site)
        with page.expect_console_message(lambda said, step=step: said.text == step):
            start(page, rig, "visit")
        page.close()
        charged = start(page := opened(tabs, site), rig, "status").evaluate("outcome")["rounds"]
        page.close()
        assert len(set(answers)) <= charged
        if charged:
            break
    assert charged == 1

    losing = False
    both = [start(opened(tabs, site), rig, "run") for _ in range(2)]
    outcomes = [with_receipt(page, rig) for page in both]
    stop.set()
    summary = served.result(WAIT)
    assert len(set(answers)) == outcomes[0]["rounds"] == outcomes[1]["rounds"] == 2
    assert outcomes[0]["epsilonSpent"] == pytest.approx(summary.privacy.epsilon, rel=1e-3)
    assert hushfed.verify(rig.out, [outcomes[0]["receipt"]]).ok
