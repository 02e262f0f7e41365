"""One session for a host, and how it begins and ends."""

import pytest

from tests.control.zookeeper.fleet import calls
from tests.support.waiting import wait_until
from tests.support.zookeeper import ZooKeeperServer

GEVENT = "import gevent.monkey; gevent.monkey.patch_all()"
CONNECTED = "guard.stats()['zookeeper']['connected']"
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
    """On a slow machine, a host may for a while find ZooKeeper unavailable."""
    return [line for line in errors.splitlines() if "ZooKeeper is" not in line]


def test_four_workers_need_one_connection(bare_fleet):
    with ZooKeeperServer("maxClientCnxns=2") as server:
        workers = [bare_fleet.use(server.hosts).worker("a") for _ in range(4)]
        for worker in workers:
            wait_until(lambda worker=worker: worker.eval(CONNECTED))
        for worker in workers:
            assert worker.eval(f"guard.breaker('{worker.pid}').force('open')")
        assert server.sessions == 1
        assert "Too many connections" not in (server.directory / "log").read_text()


@pytest.mark.parametrize("fate", ["kill", "freeze", "exit"])
def test_session_and_votes_move_when_the_elected_worker_goes(fleet, zookeeper_proxy, fate):
    # So long a session that the successor cannot be waiting for it to expire.
    first, second = (fleet.worker("a", hosts=zookeeper_proxy.hosts, timeout=60) for _ in range(2))
    first.eval("calls(guard.breaker('engine', recovery=3600), 20, fail=True)")
    wait_until(lambda: fleet.pids("votes") == [first.pid])
    second.eval(CONNECTED)
    host = fleet.children("hosts")
    getattr(first, fate)()
    wait_until(lambda: fleet.pids() == fleet.pids("votes") == [second.pid])
    assert fleet.children("hosts") == host
    if fate == "freeze":
        first.thaw()
    wait_until(lambda: zookeeper_proxy.open_connections == 1)
    assert second.eval("guard.breaker('other').force('open')")
    assert fleet.pids() == fleet.pids("votes") == [second.pid]


def test_guard_that_is_not_used_starts_nothing(fleet, zookeeper_proxy):
    assert fleet.worker(hosts=zookeeper_proxy.hosts).eval(THREADS) == 1
    assert zookeeper_proxy.connections == 0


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
def test_close_ends_the_threads_and_the_session(fleet, zookeeper_proxy, is_unavailable):
    worker = fleet.worker(hosts=zookeeper_proxy.hosts, timeout=60)
    files = worker.eval(FILES)
    wait_until(lambda: worker.eval(CONNECTED))
    if is_unavailable:
        zookeeper_proxy.cut()
    worker.eval("guard.close()")
    wait_until(lambda: worker.eval(THREADS) == 1)
    assert worker.eval(FILES) < files
    assert len(fleet.children("hosts")) == is_unavailable
    assert complaints(worker.exit()) == []


def test_close_under_gevent_ends_the_session(fleet):
    worker = fleet.worker(prelude=GEVENT, timeout=60)
    assert worker.eval("guard.breaker('engine').force('closed')")
    worker.eval("guard.close()")
    wait_until(lambda: fleet.children("hosts") == [])
    assert complaints(worker.exit()) == []


def test_closing_the_elected_guard_hands_over_to_another(fleet):
    first, second = fleet.host(name="a"), fleet.host(name="a")
    first.close()
    assert second.breaker("engine").force("open")


@pytest.mark.parametrize("prelude", ["", GEVENT], ids=["threads", "gevent"])
@pytest.mark.parametrize("is_silent_at_start", [False, True])
def test_exit_does_not_wait_for_a_silent_server(
    fleet, zookeeper_proxy, prelude, is_silent_at_start
):
    zookeeper_proxy.drop_replies = is_silent_at_start
    worker = fleet.worker(prelude=prelude, hosts=zookeeper_proxy.hosts, timeout=60)
    wait_until(lambda: (worker.eval(CONNECTED) or is_silent_at_start) and zookeeper_proxy.requests)
    zookeeper_proxy.drop_replies = True
    worker.eval("calls(guard.breaker('engine'), 20, fail=True)")
    assert "Traceback" not in worker.exit(timeout=30)
