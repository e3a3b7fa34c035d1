"""A pytest plugin that leaves out settled tests, and records each result as it comes. It needs xdist."""

import faulthandler
import os

import pytest

from .ledger import FAILED, PASSED, SKIPPED, Assignment

_assignment = Assignment.inherited()
_in_worker = False
_stderr = os.dup(2)  # Before pytest captures it.
_verdicts = {}


def pytest_addoption(parser):
    parser.addoption("--seconds-each", type=float, help="after which a test counts as hung")


def pytest_configure(config):
    global _in_worker
    _in_worker = hasattr(config, "workerinput")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.workerinput["workerid"] == "gw0":
        _assignment.list(item.nodeid for item in items)
    items[:] = [item for item in items if item.nodeid not in _assignment.settled]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hung kernel cannot be interrupted. xdist blames the exit on the test, and starts a new worker."""
    faulthandler.dump_traceback_later(item.config.getoption("seconds_each"), exit=True, file=_stderr)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    if _in_worker:
        if report.failed and "CUDA_ERROR" in report.longreprtext:
            os._exit(1)  # The error is sticky, and would fail every later test of this process.
    elif _verdicts.get(report.nodeid) != FAILED and (report.when == "call" or not report.passed):
        _verdicts[report.nodeid] = FAILED if report.failed else SKIPPED if report.skipped else PASSED
        _assignment.record(report.nodeid, _verdicts[report.nodeid], _detail(report))


def _detail(report):
    if report.skipped:
        return report.longrepr[2].removeprefix("Skipped: ")
    if report.when == "???":
        return "it hung or crashed"
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else report.longreprtext
