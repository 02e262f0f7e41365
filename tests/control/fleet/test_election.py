"""One worker syncs for a host: how it begins and ends, and who takes over."""

import re
import threading

import pytest

from pyguard._control import sync_loop
from tests.control.fleet.hosts import calls
from tests.support.waiting import wait_until

GEVENT = "import gevent.monkey; gevent.monkey.patch_all()"
CONNECTED = "connected(guard)"
THREADS = "len(__import__('os').listdir('/proc/self/task'))"
FILES = "len(__import__('os').listdir('/proc/self/fd'))"
NOTE_IMPORTS = """
import os, sys, threading
imported = []
def note(event, details):
    if event == "import" and threading.get_native_id() != os.getpid():
        imported.append(details[0])
sys.addaudithook(note)
"""


def complaints(errors):
    """On a slow machine, a host may for a while find its store unavailable."""
    return [line for line in errors.splitlines() if not re.search("(ZooKeeper|Redis) is", line)]


def test_guard_that_is_not_used_starts_nothing(fleet, proxy):
    assert fleet.worker(hosts=proxy.hosts).eval(THREADS) == 1
    assert proxy.connections == 0


@pytest.mark.parametrize("prelude", ["", GEVENT], ids=["threads", "gevent"])
def test_background_work_imports_nothing(fleet, prelude):
    """A fork in the middle of an import leaves the child a lock that nobody will release.

    And under gevent, two real threads that import one module deadlock.
    """
    calls(fleet.host().breaker("engine"), 20, fail=True)
    fleet.write("overrides/junk")
    fleet.write("rules", b'{"format": 1, "rules": [{"name": "r", "rate": "5/second"}]}')
    worker = fleet.worker(prelude=prelude + NOTE_IMPORTS)
    wait_until(lambda: worker.eval(CONNECTED))
    assert worker.eval("imported") == []


@pytest.mark.parametrize("is_unavailable", [False, True])
def test_close_ends_the_threads_and_the_session(fleet, proxy, is_unavailable):
    worker = fleet.worker(hosts=proxy.hosts, timeout=60)
    files = worker.eval(FILES)
    wait_until(lambda: worker.eval(CONNECTED))
    if is_unavailable:
        proxy.cut()
    worker.eval("guard.close()")
    wait_until(lambda: worker.eval(THREADS) == 1)
    assert worker.eval(FILES) < files
    if fleet.store == "ZooKeeper":
        assert len(fleet.children("hosts")) == is_unavailable
    assert complaints(worker.exit()) == []


def test_guard_that_is_closed_stops_syncing_before_its_next_tick(fleet, monkeypatch):
    fleet.callback((is_over := threading.Event()).set)
    monkeypatch.setattr(sync_loop.SyncLoop, "tick", lambda _: is_over.wait())
    monkeypatch.setattr(sync_loop, "_GRACE", 3600)
    before = set(threading.enumerate())
    guard = fleet.host()
    (thread,) = [it for it in set(threading.enumerate()) - before if it.name == "pyguard-sync"]
    guard.close()
    wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize("fate", ["kill", "freeze", "exit"])
def test_another_worker_syncs_when_the_elected_one_goes(fleet, fate):
    first, second = fleet.worker("a"), fleet.worker("a")
    wait_until(lambda: first.eval(CONNECTED))
    second.eval(CONNECTED)
    getattr(first, fate)()
    wait_until(lambda: second.eval("guard.breaker('engine').force('open')"))
    assert len(fleet.children("hosts")) == 1


def test_closing_the_elected_guard_hands_over_to_another(fleet):
    first, second = fleet.host(name="a"), fleet.host(name="a")
    first.close()
    assert second.breaker("engine").force("open")


@pytest.mark.parametrize("prelude", ["", GEVENT], ids=["threads", "gevent"])
@pytest.mark.parametrize("is_silent_at_start", [False, True])
def test_exit_does_not_wait_for_a_silent_server(fleet, proxy, prelude, is_silent_at_start):
    proxy.drop_replies = is_silent_at_start
    worker = fleet.worker(prelude=prelude, hosts=proxy.hosts, timeout=60)
    wait_until(lambda: (worker.eval(CONNECTED) or is_silent_at_start) and proxy.requests)
    proxy.drop_replies = True
    worker.eval("calls(guard.breaker('engine'), 20, fail=True)")
    assert "Traceback" not in worker.exit(timeout=30)
