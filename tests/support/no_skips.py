"""A plugin that fails whatever would be skipped. CI installs every program, so it allows none."""

import pytest


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    # Hardware is the one thing that cannot be installed.
    if report.skipped and "needs a CPU with" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"No skip is allowed. {report.longrepr[2]}"
    return report
