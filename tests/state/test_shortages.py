"""Running short of room or descriptors. A limit on the size of files simulates a full disk."""

import errno
import fcntl
import os
import re
import resource
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from pyguard import ConfigError, Overloaded, Rule
from pyguard.cli import main

RULES = '[[rules]]\nname = "published"\nrate = "1/day"\n'


@contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def no_room():
    return limited(resource.RLIMIT_FSIZE, 2**20)


@contextmanager
def no_descriptors():
    with limited(resource.RLIMIT_NOFILE, 256), ExitStack() as cleanup:
        with suppress(OSError):
            while True:
                cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


@pytest.mark.parametrize("change", ["force", "publish", "withdraw"])
def test_live_change_with_no_room_is_a_clear_error_and_changes_nothing(make_guard, change):
    guard = make_guard()
    engine = guard.breaker("engine")
    guard.publish(RULES)
    make_change = {
        "force": lambda: engine.force("open"),
        "publish": lambda: guard.publish(RULES.replace("published", "other")),
        "withdraw": lambda: guard.publish(None),
    }[change]
    with no_room(), pytest.raises(ConfigError, match=r"state file.*too large.*nothing has changed"):
        make_change()
    for each in guard, make_guard():
        assert [rule.name for rule in each.rules] == ["published"]
        assert each.breaker("engine").state == "closed"
    assert make_change()


def test_command_with_no_room_reports_and_says_why_it_cannot_force(make_guard, capsys):
    engine = make_guard().breaker("engine")
    with no_room():
        assert [main(["status"]), main(["breaker", "open", "engine"])] == [0, 1]
    assert "nothing has changed" in capsys.readouterr().err
    assert engine.state == "closed"


@pytest.mark.parametrize("shortage", [no_room, no_descriptors])
def test_first_use_in_a_shortage_limits_all_the_same(make_guard, workers, shortage):
    guard = make_guard(Rule("all", rate="1/day"))

    def first_use():
        with shortage():
            sms, engine = guard.limiter("sms", "1/day"), guard.breaker("engine", concurrency=1)
            assert [sms.allow(), sms.allow()] == [True, False]
            return engine.permit()

    workers.hold(first_use)
    with pytest.raises(Overloaded):
        guard.breaker("engine", concurrency=1).permit()


def test_settings_that_found_no_room_are_reported_once_and_stored_later(make_guard, caplog):
    guard = make_guard()
    with no_room():
        guard.limiter("sms", "1/day"), guard.limiter("mail", "1/day")
    assert caplog.text.count("will not know") == 1
    guard.limiter("push", "1/day")
    assert main(["reset", "sms", "key"]) == 0


def test_start_with_no_descriptor_names_the_cause(make_guard):
    make_guard(name="earlier")
    with no_descriptors(), pytest.raises(ConfigError, match="limit on open files"):
        make_guard()


def test_start_with_no_locks_names_the_cause(make_guard, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    with pytest.raises(ConfigError, match="cannot lock files"):
        make_guard()


def test_closed_guards_reserve_no_memory_that_a_fork_would_need(make_guard):
    def reserved():
        maps = re.findall(
            r"(?ms)^Size: +(\d+) kB.*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()
        )
        return sum(int(size) for size, flags in maps if "ac" in flags.split()) * 1024

    before = reserved()
    for _ in range(50):
        make_guard().close()
    assert reserved() - before < 50 * 10_000_000  # each maps over 60 MB
