"""The example's page, as a visitor with a phone's screen goes through it."""

import re
import subprocess
import sys
from datetime import datetime, timedelta

import pytest
from deployment.rig import WAIT
from javascript.mixed import PACKAGE


@pytest.fixture
def address():
    command = [sys.executable, PACKAGE / "example" / "run.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        try:
            yield re.search(r"http://\S+", example.stdout.readline())[0]
        finally:
            example.terminate()


def test_a_visitor_consents_gets_a_forecast_and_withdraws(browser, address, tmp_path):
    # Half a kWh in each half hour from 18:00 to 19:00, and a tenth in the others.
    times = (datetime(2025, 3, 3) + timedelta(minutes=30 * step) for step in range(48 * 10))
    rows = (f"{time:%d.%m.%Y;%H:%M};{'0,5' if time.hour == 18 else '0,1'}\r\n" for time in times)
    (file := tmp_path / "meter.csv").write_text("Zähler 7\r\nDatum;Zeit;kWh\r\n" + "".join(rows))
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        page, requests, errors = context.new_page(), [], []
        context.on("request", lambda request: requests.append(request))
        page.on("pageerror", errors.append)
        page.set_default_timeout(1000 * WAIT)
        page.goto(address)
        page.locator("#choose").wait_for()
        page.set_input_files("#file", file)
        page.locator("#consent").wait_for()
        assert "a sum over 8 homes" in page.inner_text("#plain")
        assert sum(request.method == "POST" for request in requests) == 1  # It asked for the terms.
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.click("#decline")
        page.get_by_text("Nothing of your readings has left").wait_for()
        page.set_input_files("#file", file)
        page.click("#agree")
        page.locator("#forecast").wait_for()
        total = re.match(r"About (\S+) kWh from 2025-03-13 .* at 18:00", page.inner_text("#total"))
        assert float(total[1]) == pytest.approx(5.6, rel=0.4)
        spent = re.fullmatch(r"ε = (\S+) of \1, in 3 rounds.", page.inner_text("#spent"))
        assert float(spent[1]) == pytest.approx(4, abs=0.02)
        assert "The run is over" in page.inner_text("#status")
        page.click("#withdraw")
        page.get_by_text("You have withdrawn").wait_for()
        page.reload()
        page.get_by_text("You have withdrawn").wait_for()
    assert errors == [] and all(request.url.startswith(f"{address}/") for request in requests)
