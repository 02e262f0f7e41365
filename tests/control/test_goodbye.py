"""A process that is ending waits a second in all for a report that never goes out."""

from types import SimpleNamespace

import pytest

from pyguard._control import goodbye


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(goodbye, "time", clock)
    monkeypatch.setattr(goodbye, "unpatched", lambda *_: sleep)
    monkeypatch.setattr(goodbye, "_goodbyes", set())
    return clock


def owed():
    made = goodbye.Goodbye()
    made.set_owed(made, True)
    return made


def test_closing_and_then_exiting_waits_once(clock):
    (one := owed()).say()
    one.say()
    assert clock.now == pytest.approx(1, abs=0.01)


def test_guards_share_the_wait_at_exit(clock):
    goodbye._say([owed() for _ in range(10)])
    assert clock.now == pytest.approx(1, abs=0.01)


def test_guard_that_owes_no_report_does_not_wait(clock):
    goodbye.Goodbye().say()
    assert clock.now == 0


def test_process_that_ran_on_waits_again(clock):
    (one := owed()).say()
    clock.now = 100
    one.say()
    assert clock.now == pytest.approx(101, abs=0.01)
