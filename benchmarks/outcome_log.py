"""A pytest plugin that writes each outcome as it comes, so that a killed run keeps its results."""

import json
import os
from typing import Any

OUTCOME_LOG = "UNITER_OUTCOME_LOG"


def pytest_runtest_logreport(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ or (report.passed and report.when != "call"):
        return
    detail = ""
    if report.skipped:
        detail = report.longrepr[-1].removeprefix("Skipped: ")
    elif report.failed:
        detail = getattr(
            getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext
        )
    with open(os.environ[OUTCOME_LOG], "a") as log:
        log.write(json.dumps([report.nodeid, report.outcome, detail]) + "\n")


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        pytest_runtest_logreport(report)
