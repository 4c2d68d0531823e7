"""Only a queue that stays long counts as overload."""

import pytest

from extproc.telemetry import backlog as backlog_module
from extproc.telemetry.backlog import Backlog
from extproc.telemetry.checks import Checks
from tests.support import Clock, until


@pytest.mark.parametrize(("requests", "seconds", "overloaded"), [(50, 5, False), (200, 0.4, False), (200, 1, True)])
async def test_late_requests_are_shed_only_after_a_long_run_of_them(requests, seconds, overloaded):
    checks = Checks()
    clock = Clock()
    backlog = Backlog(checks, clock=clock)
    for _ in range(requests):
        clock.now += seconds / requests
        shed = backlog.sheds(0.5)
    assert shed == overloaded
    assert checks.all()[0].ok != overloaded

    assert not backlog.sheds(0.01)
    assert backlog.sheds(0.5) == overloaded
    clock.now += 2
    assert not backlog.sheds(0.5)


async def test_the_start_and_the_end_of_an_overload_are_reported(monkeypatch):
    monkeypatch.setattr(backlog_module, "_CHECK_SECONDS", 0.01)
    clock = Clock()
    reports = []
    backlog = Backlog(Checks(), clock=clock, on_report=reports.append)
    while not backlog.sheds(0.5):
        clock.now += 0.01
    assert reports == [True]

    clock.now += 1
    await until(lambda: reports[-1] is False)
