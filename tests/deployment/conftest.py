import pytest

from hushfed.deployment import link, serving


@pytest.fixture(autouse=True)
def quick_report(monkeypatch, request):
    """Drawing the charts costs more than a whole small run."""
    if "real_report" not in request.fixturenames:
        monkeypatch.setattr(serving, "write_report", lambda _: None)


@pytest.fixture
def real_report():
    pass


@pytest.fixture
def eager_clients(monkeypatch):
    """They find a coordinator that was started again within a moment."""
    monkeypatch.setattr(link, "LONGEST_DELAY", 0.2)
