"""A pytest plugin that confines a CUDA error to the test that caused it, and logs every result.

A CUDA error such as a device-side assert fails every later call in its process. So the test that
leaves the context failed is reported as failed, and its xdist worker exits and is replaced.
"""

import json
import os
from pathlib import Path

import pytest
import torch

CONTEXT_FAILED = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--result-log",
        type=Path,
        metavar="FILE",
        help="append each test's outcome and failure text to FILE as a line of JSON, immediately",
    )


def pytest_configure(config):
    path = config.getoption("result_log")
    if path and not hasattr(config, "workerinput"):  # the controller receives every report
        config.pluginmanager.register(ResultLog(path))


class ResultLog:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            record = {
                "test": report.nodeid,
                "outcome": report.outcome,
                "seconds": round(report.duration, 2),
                "text": report.longreprtext if report.failed else "",
            }
            with self.path.open("a") as file:
                file.write(json.dumps(record) + "\n")


def get_context_error():
    """Returns the CUDA context's error message, or "" if the context is usable."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return ""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if CONTEXT_FAILED not in item.stash and (error := get_context_error()):
        item.stash[CONTEXT_FAILED] = error
        if not report.failed:  # kernels are asynchronous, so the test may not have seen the error
            report.outcome, report.longrepr = "failed", f"the CUDA context failed: {error}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Runs after the failure was reported."""
    if CONTEXT_FAILED in item.stash:
        if hasattr(item.config, "workerinput"):
            os._exit(1)
        item.session.shouldfail = f"the CUDA context failed in {item.nodeid}"
    return (yield)
