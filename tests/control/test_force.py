import threading
from contextlib import suppress

import pytest

from pyguard import BreakerOpen, ConfigError, Rule
from pyguard._control import publisher
from pyguard._rules import live_registry as registry
from pyguard._runtime import waiting
from tests.support.clients import WSGIClient
from tests.support.servers import TIMEOUT


def fail(breaker, times=1):
    for _ in range(times):
        with suppress(BreakerOpen), breaker.permit() as permit:
            permit.fail()


def test_forced_open_makes_no_probe_until_released(make_guard, clock):
    breaker = make_guard().breaker("b")
    assert breaker.force("open") is True
    clock.advance("300d")
    with pytest.raises(BreakerOpen) as refusal:
        breaker.permit().__enter__()
    assert refusal.value.retry_after == 5
    breaker.force(None)
    assert breaker.state == "closed"


def test_forced_closed_holds_no_failure_against_it_later(make_guard):
    guard = make_guard()
    breaker = guard.breaker("b", min_calls=2)
    fail(breaker, 2)
    breaker.force("closed")
    fail(breaker, 10)
    assert guard.stats()["breakers"]["b"]["failed"] == 12
    breaker.force(None)
    fail(breaker)
    assert breaker.state == "closed"
    fail(breaker)
    assert breaker.state == "open"


def test_releasing_what_is_not_forced_changes_nothing(make_guard):
    breaker = make_guard().breaker("b", min_calls=1)
    fail(breaker)
    breaker.force(None)
    assert breaker.state == "open"


def test_override_ends_on_time_in_every_worker(make_guard, clock):
    make_guard().breaker("b").force("open", duration="10m")
    clock.advance(599)
    other = make_guard().breaker("b")
    assert other.state == "open"
    clock.advance(1)
    assert other.state == "closed"


def test_override_reaches_other_processes_and_only_its_breaker(make_guard, workers):
    client = WSGIClient(make_guard(Rule("a", path="/a", breaker=True), Rule("b", breaker=True)))
    workers.run(lambda: make_guard().breaker("a").force("open"))
    assert [client.get("/a").status, client.get("/b").status] == [503, 200]


@pytest.mark.parametrize("max_keys", [1000, 50_000, 10])
def test_override_survives_a_restart(make_guard, max_keys):
    with make_guard() as guard:
        guard.breaker("a/b é").force("open")
    assert make_guard(max_keys=max_keys).breaker("a/b é").state == "open"


def test_each_change_is_announced_once_a_host(make_guard):
    heard = []
    first, second = (
        make_guard().breaker("b", on_change=lambda *change: heard.append(change[2])) for _ in "12"
    )
    for state in "open", "open", "closed", "open", None:
        first.force(state)
        assert second.state == (state or "closed")
    assert heard == ["open", "closed", "open", "closed"]


@pytest.mark.parametrize(("old", "new"), [(None, "open"), ("open", None)])
def test_worker_that_is_still_reading_a_change_does_not_undo_it(make_guard, monkeypatch, old, new):
    operator, slow = make_guard().breaker("b"), make_guard().breaker("b")
    operator.force(old)
    assert slow.state == (old or "closed")
    operator.force(new)
    reading, go_on, read_live_config = (
        threading.Event(),
        threading.Event(),
        registry.read_live_config,
    )

    def held_up(control):
        reading.set()
        go_on.wait()
        return read_live_config(control)

    monkeypatch.setattr(registry, "read_live_config", held_up)
    reader = threading.Thread(target=lambda: slow.state)
    reader.start()
    reading.wait()
    meanwhile = slow.state
    go_on.set()
    reader.join()
    assert meanwhile == (new or "closed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["opne"], 'did you mean "open"'),
        (["half_open"], "force"),
        ([True], "force"),
        (["open", 0], "duration"),
        (["open", "soon"], "duration"),
        ([None, 60], "duration"),
    ],
)
def test_bad_override_is_refused(make_guard, arguments, message):
    breaker = make_guard().breaker("b")
    with pytest.raises(ConfigError, match=f'breaker "b": .*{message}'):
        breaker.force(*arguments)
    assert breaker.state == "closed"


def test_disabled_guard_takes_no_override(make_guard):
    breaker = make_guard(enabled=False).breaker("b")
    assert (breaker.force("open"), breaker.state) == (False, "closed")


@pytest.mark.parametrize("call", ["force", "publish"])
def test_change_is_in_force_on_return_though_another_thread_applies_it(
    make_guard, monkeypatch, call
):
    guard = make_guard()
    breaker, is_reading, may_read = guard.breaker("b"), threading.Event(), threading.Event()
    assert breaker.state == "closed"
    other = threading.Thread(target=lambda: breaker.state)
    read_live_config, update_live_config, run = (
        registry.read_live_config,
        publisher.update_live_config,
        waiting.run,
    )

    def held_up(control):
        is_reading.set()
        may_read.wait(TIMEOUT)
        return read_live_config(control)

    def overtaken(control, change):
        update_live_config(control, change)
        other.start()
        is_reading.wait(TIMEOUT)

    def release_once_it_waits(plan):
        run(lambda wake: (may_read.set() or seconds for seconds in plan(wake)))

    monkeypatch.setattr(registry, "read_live_config", held_up)
    monkeypatch.setattr(publisher, "update_live_config", overtaken)
    monkeypatch.setattr(publisher, "_TIMEOUT_SECONDS", TIMEOUT)
    monkeypatch.setattr(waiting, "run", release_once_it_waits)
    try:
        if call == "force":
            breaker.force("open")
            assert breaker.state == "open"
        else:
            guard.publish('[[rules]]\nname = "none"\nrate = 0')
            assert WSGIClient(guard).get().status == 429
    finally:
        may_read.set()
        other.join()
