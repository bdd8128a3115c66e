import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest
def test_unlisted(): pytest.skip("a package is missing")
def test_listed(): pytest.skip("there is no CUDA device here")
"""


def test_ci_fails_on_a_skip_that_is_not_listed(tmp_path, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("skips")
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("skips.py").read_text())
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest; pytest.importorskip('absent_package')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    ran = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "1 failed, 1 skipped, 1 error" in ran.stdout
