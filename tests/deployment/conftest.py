import os

import pytest
from deployment.clock import Clock

from hushfed.deployment.client import link, visit
from hushfed.deployment.coordinator import api


@pytest.fixture(autouse=True)
def quick_report(monkeypatch, request):
    """Drawing the charts costs more than a whole small run."""
    if "real_report" not in request.fixturenames:
        monkeypatch.setattr(api, "write_report", lambda _: None)


@pytest.fixture(autouse=True)
def no_proxy_of_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def real_report():
    pass


@pytest.fixture
def eager_clients(monkeypatch):
    """They find a coordinator that was started again within a moment, and answer at once."""
    monkeypatch.setattr(visit, "slot_for", lambda seconds: seconds)
    monkeypatch.setattr(link, "LONGEST_DELAY", 0.2)
