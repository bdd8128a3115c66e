"""A pytest plugin. Under CI, a skip that is not listed is a test that silently stopped running."""

import os

import pytest

ALLOWED_SKIPS = (
    "there is no CUDA device",
    "there is a CUDA device",
    "set HUSHFED_TEST_DATA",
)


def fail_unlisted_skip(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = str(report.longrepr)
        if not any(allowed in reason for allowed in ALLOWED_SKIPS):
            report.outcome, report.longrepr = "failed", f"CI allows no such skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unlisted_skip((yield))
