import shutil

import pytest
from deployment.conftest import no_proxy_of_the_environment, quick_report, real_report  # noqa: F401
from javascript.mixed import PACKAGE
from report.test_page import browser  # noqa: F401


@pytest.fixture(autouse=True)
def built_client():
    if not shutil.which("node"):
        pytest.skip("Node is not on PATH")
    if not (PACKAGE / "dist" / "cli.js").exists():
        pytest.skip("the JavaScript client is not built: run `make client`")
