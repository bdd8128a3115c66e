"""report.html as a browser shows it."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from toys import send

import hushfed

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SCRIPT = "</title></pre><script>document.title = 'taken'</script>"
IMAGE = '"><img src="absent.png">{{ 7 * 7 }}'
LONG = "w" * 150
FORMULA = "=1+1"
NAMES = [SCRIPT, IMAGE, LONG, FORMULA]
NOISED = {"aggregation.clip": 1.0, "privacy": {"delta": 1e-5, "noise_multiplier": 4.0}}
OVERFLOWING = """[document.documentElement, ...document.querySelectorAll(".tile, .panel, li, p")]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 60))"""
EVERYTHING = {
    "secure_aggregation": {"max_dropout": 0.5},
    "privacy.amplification": False,
    "aggregation.clip": "adaptive",
    "training.cohort": 12,
    "training.rounds": 2,
    "data.holdout_by": "rows",
    "evaluation": {},
    "personalisation": {},
    "population.drift_steps": 2,
    "population.devices.all": {"examples_per_second": 9, "compute_watts": 2, "availability": 0.9},
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser):
    # Without the page's own policy, so that it cannot hide a fault in the escaping.
    page = browser.new_page(bypass_csp=True)
    requests, errors = [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.append(request.url))

    def visit(folder):
        address = (folder / "report.html").as_uri()
        page.goto(address)
        assert (requests, errors) == ([address], [])
        return page

    yield visit
    page.close()


def train(folder, settings):
    x, client = np.random.default_rng(0).normal(size=120), np.arange(120) // 3
    names = [NAMES[number % 4] for number in client]
    ids = [f"{name}{number}" for name, number in zip(names, client, strict=True)]
    frame = pl.DataFrame(
        {"id": ids, "x": x, IMAGE: names, SCRIPT: np.where(x > 0, "<b>y</b>", "n")}
    )
    data = hushfed.Federation.from_frame(frame, client="id", target=SCRIPT, segment=IMAGE)
    spec = {
        "name": SCRIPT,
        "purpose": IMAGE + LONG,
        "authorization": SCRIPT,
        "seed": 0,
        "data": {"holdout": 0.4},
        "training": {"rounds": 3, "cohort": 5},
        "aggregation": {"clip": 1.0},
        "privacy": {"epsilon": 1.0, "delta": 1e-5, "noise_multiplier": 9.0},
    }
    hushfed.simulate(hushfed.load_spec(spec, settings), data=data, out=folder)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run") / f"<img src=x> {LONG}", {})


def edited(run, tmp_path, name, change):
    folder = shutil.copytree(run, tmp_path / "copy")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    return folder


def test_it_shows_the_commitments_the_charts_and_the_segments(show, run):
    page, summary = show(run), json.loads((run / "summary.json").read_bytes())
    assert page.inner_text("#verdict").startswith("Verified")
    local, hidden, private = page.locator(".commitment .status").all_inner_texts()
    assert (local, hidden) == ("Simulated", "Not claimed")
    assert (
        0 <= float(private.removeprefix("Rehearsal of ε = ")) - summary["privacy"]["epsilon"] < 0.01
    )
    for chart in ("#quality-chart", "#epsilon-chart"):
        assert page.locator(f"{chart} > svg").bounding_box()["width"] > 200
    rows = page.locator("#quality tbody tr").all_inner_texts()
    for row, figures in zip(rows, summary["quality"]["segments"].values(), strict=True):
        assert f"{figures['accuracy']:.1%}" in row


def test_hostile_names_stay_text(show, run):
    page = show(run)
    assert page.locator("script, img, b").count() == 0
    assert page.inner_text("h1") == SCRIPT
    assert page.title().startswith(SCRIPT)
    assert set(page.locator("#quality tbody th").all_inner_texts()) == set(NAMES)
    assert set(page.locator("#shares tbody th").all_inner_texts()) == set(NAMES)
    assert f"that predicts {SCRIPT}" in page.inner_text("header")
    assert "recall of <b>y</b>" in page.inner_text("#quality thead")


@pytest.mark.parametrize("kind", ["plain", "private", "everything", "failed", "published"])
def test_it_fits_a_phone_and_a_desk_without_error_or_request(show, run, cli, tmp_path, kind):
    folder = run
    if kind == "failed":
        cli("report", folder := edited(run, tmp_path, "ledger.sqlite", lambda _: b"cut"))
    elif kind == "published":
        public = {"seed": None, "population.size": 24}
        send([0.5] * 24, public | {"name": SCRIPT + LONG} | NOISED, out=tmp_path / "own")
        assert cli("publish", tmp_path / "own", "--out", folder := tmp_path / "copy").status == 0
    elif kind != "private":
        folder = train(tmp_path, {"privacy": None} if kind == "plain" else EVERYTHING)
    page = show(folder)
    assert page.locator("script, img, b").count() == 0
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OVERFLOWING) == []


def test_every_figure_is_marked(show, run):
    unmarked = """[...document.querySelectorAll("table, figure, .tile")].filter(part =>
        ![part, part.previousElementSibling, part.parentElement.previousElementSibling,
          part.closest("section")?.querySelector("h2")].some(near => near?.querySelector(".tag"))
    ).map(part => part.textContent)"""
    page = show(run)
    assert page.evaluate(unmarked) == []
    for exact in ("#segments h2", "#turnout h2", "#costs h2", "#quality-chart"):
        assert page.inner_text(f"{exact} .tag") == "outside the guarantee"


def test_it_follows_the_dark_scheme_except_on_paper(show, run):
    page = show(run)
    colour = "getComputedStyle(document.querySelector('svg text')).fill"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    page.emulate_media(media="print")
    assert page.evaluate(colour) == light


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("spec.toml", lambda text: text.replace(b"clip = 1.0", b"")),
        ("summary.json", lambda text: text.replace(b'"epsilon": 0.', b'"epsilon": 0.0')),
        ("model.safetensors", lambda content: content[:-4] + b"1234"),
    ],
)
def test_a_tampered_run_claims_nothing(show, run, cli, tmp_path, name, change):
    folder = edited(run, tmp_path, name, change)
    assert cli("report", folder, "--json").json["status"] == "failed"
    page = show(folder)
    assert page.inner_text("#verdict").startswith("Failed")
    assert page.inner_text("#private .status") == "Not claimed"
    assert "ε" not in page.inner_text("main")


def test_a_run_without_privacy_or_test_data_says_so(show, tmp_path):
    send([1.0], out=tmp_path)
    page = show(tmp_path)
    assert "No privacy is claimed" in page.inner_text("#private")
    assert "Not measured" in page.inner_text("main")
    assert "ε" not in page.inner_text("body")


@pytest.mark.parametrize(
    ("name", "key"), [("summary.json", b'"examples"'), ("rounds.jsonl", b'"invited"')]
)
def test_records_that_cannot_be_shown_give_one_message(run, cli, tmp_path, name, key):
    folder = edited(run, tmp_path, name, lambda text: text.replace(key, b'"x' + key[1:]))
    failed = cli("report", folder)
    [message] = failed.err.splitlines()
    assert (failed.status, name in message) == (1, True)
