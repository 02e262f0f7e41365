"""One session for a host, and how it begins and ends."""

import pytest

from tests.control.fleet.test_election import CONNECTED, GEVENT, complaints
from tests.support.waiting import wait_until
from tests.support.zookeeper import ZooKeeperServer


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


def test_close_under_gevent_ends_the_session(fleet):
    worker = fleet.worker(prelude=GEVENT, timeout=60)
    assert worker.eval("guard.breaker('engine').force('closed')")
    worker.eval("guard.close()")
    wait_until(lambda: fleet.children("hosts") == [])
    assert complaints(worker.exit()) == []
