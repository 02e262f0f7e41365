"""A file is kept for its published rules and overrides only while they apply."""

import os

import pytest

from tests.support.processes import run_python
from tests.support.released import ReleasedWorker
from tests.support.waiting import wait_until

RULES = '[[rules]]\nname = "published"\nrate = "1/day"\n'


def fail(breaker):
    with breaker.permit() as permit:
        permit.fail()


def force_briefly(guard):
    guard.breaker("engine").force("closed", duration="1ms")
    wait_until(lambda: guard.stats()["breakers"]["engine"]["why"] is None)


@pytest.fixture
def is_swept(make_guard, state_dir):
    def is_swept():
        (path,) = state_dir.glob("test.*")
        os.utime(path, (0, 0))
        make_guard(name="another")
        return not path.exists()

    return is_swept


@pytest.mark.parametrize(
    ("then", "swept"),
    [
        (lambda guard: None, True),
        (force_briefly, True),
        (lambda guard: guard.publish(RULES), False),
        (lambda guard: guard.breaker("engine").force("open", duration="1h"), False),
        (lambda guard: guard.block("203.0.113.7"), False),
        (lambda guard: guard.block("203.0.113.7") and guard.unblock("203.0.113.7"), True),
        (lambda guard: guard.limiter("daily", "1/day").allow(), False),
        (lambda guard: fail(guard.breaker("engine")), False),
    ],
    ids=[
        "nothing",
        "lapsed-override",
        "rules",
        "override",
        "block",
        "unblocked",
        "bucket",
        "failure",
    ],
)
def test_file_whose_rules_were_withdrawn_stays_only_if_it_matters(
    make_guard, is_swept, then, swept
):
    with make_guard() as guard:
        guard.publish(RULES)
        guard.publish(None)
        then(guard)
    assert is_swept() == swept


def test_file_whose_rules_were_withdrawn_stays_while_in_use(make_guard, is_swept, workers):
    with make_guard() as guard:
        guard.publish(RULES)
        guard.publish(None)
    workers.hold(make_guard)
    assert not is_swept()


@pytest.mark.parametrize("last", [None, RULES])
def test_releases_file_is_swept_once_its_rules_are_withdrawn(is_swept, last):
    with ReleasedWorker() as old:
        old.run(f"guard = Guard('test', max_keys=10); guard.publish({RULES!r})")
        old.run(f"guard.publish({last!r})")
    assert is_swept() == (last is None)


def test_sweep_reads_nothing_past_the_end_of_a_releases_file(state_dir):
    """That is a bus error, which a crash reporter that started after a guard would get first."""
    with ReleasedWorker() as old:
        old.run(f"guard = Guard('test', max_keys=10); guard.publish({RULES!r})")
        old.run("guard.publish(None)")
    (path,) = state_dir.glob("test.*")
    done = run_python(f"""
        import faulthandler, os
        from pyguard import Guard

        first = Guard("first", max_keys=10)
        faulthandler.enable()
        os.utime({str(path)!r}, (0, 0))
        Guard("second", max_keys=10)
    """)
    assert (done.returncode, done.stderr, path.exists()) == (0, "", False)
