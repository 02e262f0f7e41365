import logging
import threading
import time
import uuid

import pytest

from pyguard import Rule
from tests.control.fleet.hosts import RULES, calls, rule_names
from tests.support.clients import WSGIClient
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until
from tests.support.zookeeper import connect

RULE = Rule("route", breaker=True)


def assert_serves_alone(guard):
    client = WSGIClient(guard)
    assert {client.get("/").status for _ in range(50)} == {200}
    assert calls(guard.breaker(uuid.uuid4().hex, recovery=3600), 50, fail=True) == 20


def assert_all_flows(first, second):
    name = uuid.uuid4().hex
    voted, forced = second.breaker(name, quorum=1), second.breaker(name + "!")
    calls(first.breaker(name), 20, fail=True)
    first.breaker(name + "!").force("open")
    second.publish(RULES.format(name) + '\npath = "/none"')
    wait_until(lambda: voted.state == forced.state == "open" and name in rule_names(first), TIMEOUT)


def test_fleet_rides_out_a_server_that_is_down_at_start_killed_and_frozen(
    zookeeper_server, bare_fleet, logged, caplog
):
    server = zookeeper_server
    server.stop()
    bare_fleet.use(server.hosts)
    guards = [bare_fleet.host(RULE, wait=False, timeout=2) for _ in range(2)]

    def unanswered_warnings():  # a slow machine may add outages of its own
        return len(logged("is unavailable")) - len(logged("is back"))

    outages = [(lambda: None, server.start), (server.stop, server.start)]
    for begin, end in [*outages, (server.freeze, server.thaw)]:
        begin()
        wait_until(lambda: unanswered_warnings() == 2)
        for guard in guards:
            assert_serves_alone(guard)
        end()
        assert_all_flows(*guards)
        wait_until(lambda: unanswered_warnings() == 0)
        notable = [each for each in caplog.records if each.levelno >= logging.WARNING]
        assert {each.name for each in notable} == {"pyguard"}


@pytest.mark.parametrize("data", ["lost", "older"])
def test_host_rejoins_whatever_data_the_server_comes_back_with(
    zookeeper_server, bare_fleet, logged, data
):
    first, second = bare_fleet.use(zookeeper_server.hosts).of(2)
    assert first.publish(RULES.format("older"))
    backup = zookeeper_server.backup() if data == "older" else None
    calls(first.breaker("engine", recovery=3600), 20, fail=True)
    for n in range(30):  # so that its clients have seen more than the server remembers
        assert first.publish(RULES.format(f"newer-{n}"))
    wait_until(lambda: rule_names(second) == ["newer-29"])
    zookeeper_server.restart(lose_data=True, backup=backup)
    if backup:
        wait_until(lambda: rule_names(first) == rule_names(second) == ["older"], TIMEOUT)
    else:
        wait_until(lambda: len(logged("lost its data")) == 2, TIMEOUT)
        newcomer = bare_fleet.host()
        wait_until(lambda: rule_names(newcomer) == ["newer-29"])
        assert rule_names(first) == rule_names(second) == ["newer-29"]
        assert logged("the rules in the code apply") == []
    wait_until(lambda: second.breaker("engine", quorum=1).state == "open")
    assert_all_flows(first, second)


def test_host_whose_session_expired_catches_up(fleet, zookeeper_proxy):
    other, cut_off = fleet.host(), fleet.host(RULE, hosts=zookeeper_proxy.hosts, timeout=2)
    calls(cut_off.breaker("engine"), 20, fail=True)
    other.breaker("released").force("open")
    fleet.await_votes(1, cut_off)
    zookeeper_proxy.cut()
    wait_until(lambda: len(fleet.children("hosts")) == 1)
    assert fleet.children("votes") == []
    assert_serves_alone(cut_off)
    assert other.publish(RULES.format("meanwhile"))
    assert other.breaker("released").force(None)
    zookeeper_proxy.restore()
    wait_until(lambda: "meanwhile" in rule_names(cut_off), TIMEOUT)
    assert cut_off.breaker("released").state == "closed"
    fleet.await_votes(2)
    assert len(fleet.children("hosts")) == 2
    assert_all_flows(other, cut_off)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_host_outlives_kazoos_connection_thread(fleet, monkeypatch):
    """kazoo 2.9's dies if the wall clock steps back by 25 days just as it sets a time-out."""
    monkeypatch.setattr("pyguard._control.sync_loop.NEW_CLIENT_SECONDS", 2)
    guard, deaths = fleet.host(), []

    def select(*_):
        deaths.append(threading.current_thread())
        raise OverflowError("timeout is too large")

    with monkeypatch.context() as patch:
        patch.setattr("pyguard._control.zookeeper.handler.Handler.select", select)
        wait_until(lambda: deaths)[0].join()
    fleet.settle(guard)
    for thread in deaths:
        thread.join()


def test_fleet_outlives_the_ensembles_leader(zookeeper_ensemble, bare_fleet):
    hosts = zookeeper_ensemble.hosts
    guards = bare_fleet.use(hosts, connect(hosts)).of(2, RULE)
    assert_all_flows(*guards)
    zookeeper_ensemble.leader.stop()
    assert_serves_alone(guards[0])
    assert_all_flows(*guards)
    bare_fleet.await_votes(3)
    assert_all_flows(bare_fleet.host(), guards[0])  # one of its three servers is dead
    bare_fleet.close()


def test_pass_that_takes_long_keeps_its_session(fleet, zookeeper_proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.sync_loop.NEW_CLIENT_SECONDS", 2)
    guard = fleet.host(hosts=zookeeper_proxy.hosts)
    connections = zookeeper_proxy.connections
    engine = guard.breaker("engine", on_change=lambda *_: time.sleep(2.1))
    fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
    fleet.settle(guard)
    assert engine.state == "open"
    assert zookeeper_proxy.connections == connections
