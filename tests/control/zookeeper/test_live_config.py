import asyncio
import json
import time

import pytest

from pyguard import Guard, Rule
from pyguard._state.live_config import read_live_config
from pyguard.middleware import ASGIMiddleware
from tests.control.zookeeper.fleet import RULES, calls, connected, rule_names
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until


def test_override_reaches_every_host_and_any_may_release_it(fleet):
    first, second = (guard.breaker("engine") for guard in fleet.of(2))
    assert first.force("open")
    wait_until(lambda: second.state == "open")
    assert fleet.host().breaker("engine").state == "open"
    assert second.force("closed")
    wait_until(lambda: first.state == "closed")
    assert calls(first, 50, fail=True) == 50
    assert first.force(None)
    assert fleet.children("overrides") == []
    wait_until(lambda: calls(second, 50, fail=True) < 50)


def test_override_ends_everywhere_after_its_duration(fleet, clock):
    guards = fleet.of(2)
    both = [guard.breaker("engine") for guard in guards]
    both[0].force("open", duration="1h")
    wait_until(lambda: both[1].state == "open")
    clock.advance(3500)
    assert [each.state for each in both] == ["open", "open"]
    clock.advance(101)
    fleet.settle(*guards)
    assert [each.state for each in both] == ["closed", "closed"]


def test_override_that_ended_long_ago_is_removed(fleet):
    fleet.write("overrides/engine", b'{"format": 1, "state": "open", "until": 1000}')
    assert fleet.host().breaker("engine").state == "closed"
    assert fleet.children("overrides") == []


def test_published_rules_reach_every_host_and_outlive_them(fleet, logged):
    rule = Rule("all", rate="1000/second")
    first, second = fleet.of(2, rule)
    assert first.publish(RULES.format("all"))
    wait_until(lambda: WSGIClient(second).get("/").status == 429)
    first.close(), second.close()
    wait_until(lambda: len(logged("published rules apply")) == 2)
    client = WSGIClient(third := fleet.host(rule))
    wait_until(lambda: len(logged("published rules apply")) == 3)  # another thread installs them
    assert [client.get("/").status for _ in range(2)] == [200, 429]
    assert third.publish(None)
    assert fleet.read("rules") is None
    assert client.get("/").status == 200


def test_host_is_not_connected_until_its_elected_worker_applies_the_live_config(fleet, monkeypatch):
    assert fleet.host().publish(RULES.format("new"))
    guard, was_connected = fleet.enter_context(Guard("test", **fleet.options())), []
    control = guard._parts.publisher.control
    monkeypatch.setattr(
        guard._parts.registry, "_install_tables", lambda *_: was_connected.append(control.connected)
    )
    guard._parts.attachment.refresh()  # it starts the thread that fetches the live config
    assert wait_until(lambda: was_connected) == [False]


def test_asgi_app_has_the_live_config_before_its_first_request(fleet):
    async def app(*_):
        pass

    fleet.host().publish(RULES.format("new"))
    with Guard("test", **fleet.options()) as guard:
        asyncio.run(ASGIMiddleware(app, guard)({"type": "lifespan"}, None, None))
        wait_until(
            lambda: read_live_config(guard._parts.publisher.control)[1]
        )  # asking the guard is a use
        wait_until(lambda: rule_names(guard) == ["new"])  # another thread may be installing them


def test_rules_of_nearly_a_megabyte_fit_in_a_node(fleet):
    first, second = fleet.of(2)
    paths = json.dumps([f"/{n}/{'x' * 970}" for n in range(1000)])
    assert first.publish(f"{RULES.format('big')}\npath = {paths}")
    wait_until(lambda: rule_names(second) == ["big"])


@pytest.mark.parametrize("host", ["a", "elsewhere"], ids=["unelected worker", "short script"])
def test_any_process_can_make_changes(fleet, host):
    guards = [fleet.host(name="a"), fleet.host(name="b")]
    script = fleet.worker(host)
    changes = f"guard.breaker('engine').force('open'), guard.publish({RULES.format('new')!r})"
    assert script.eval(changes) == (True, True)
    script.exit()
    wait_until(lambda: all(rule_names(guard) == ["new"] for guard in guards))
    wait_until(lambda: all(guard.breaker("engine").state == "open" for guard in guards))


def test_changes_made_in_an_outage_hold_on_the_host_and_spread_later(fleet, zookeeper_proxy):
    cut_off, other = fleet.host(hosts=zookeeper_proxy.hosts), fleet.host()
    assert cut_off.breaker("old").force("open")
    zookeeper_proxy.cut()
    wait_until(lambda: not connected(cut_off))
    assert not cut_off.breaker("new").force("open")
    assert not cut_off.breaker("old").force(None)
    assert not cut_off.publish(RULES.format("new"))

    def seen_by(guard):
        return [guard.breaker("new").state, guard.breaker("old").state, *rule_names(guard)]

    assert seen_by(cut_off) == ["open", "closed", "new"]
    assert seen_by(other) == ["closed", "open"]
    zookeeper_proxy.restore()
    wait_until(lambda: seen_by(other) == ["open", "closed", "new"])


def test_change_that_waited_is_superseded_by_a_later_one(
    fleet, zookeeper_proxy, monkeypatch, logged
):
    monkeypatch.setattr("pyguard._control.zookeeper.reconciler._LATE_SECONDS", 0)
    zookeeper_proxy.cut()
    cut_off = fleet.host(hosts=zookeeper_proxy.hosts, wait=False)
    assert not cut_off.publish(RULES.format("earlier"))
    assert fleet.host().publish(RULES.format("later"))
    zookeeper_proxy.restore()
    wait_until(lambda: rule_names(cut_off) == ["later"])
    assert len(logged("is superseded")) == 1


def test_change_that_waited_does_not_undo_a_later_withdrawal(fleet, zookeeper_proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.zookeeper.reconciler._LATE_SECONDS", 0)
    zookeeper_proxy.cut()
    cut_off, other = fleet.host(hosts=zookeeper_proxy.hosts, wait=False), fleet.host()
    assert not cut_off.breaker("engine").force("open")
    assert not cut_off.publish(RULES.format("earlier"))
    assert other.breaker("engine").force(None)
    assert other.publish(None)
    assert fleet.children("withdrawn") == ["overrides%2Fengine", "rules"]
    assert other.breaker("again").force(None)
    time.sleep(0.002)  # ZooKeeper's times are whole milliseconds
    assert not cut_off.breaker("again").force("open")
    zookeeper_proxy.restore()
    fleet.settle(cut_off, other)
    for guard in (cut_off, other):
        states = [guard.breaker(name).state for name in ("engine", "again")]
        assert (states, rule_names(guard)) == (["closed", "open"], [])


def test_change_is_not_superseded_by_the_hosts_own_earlier_one(fleet, zookeeper_proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.zookeeper.reconciler._LATE_SECONDS", 0)
    unanswered = []

    def put(session, path, data):
        zookeeper_proxy.cut()
        unanswered.append((path, data))
        raise TimeoutError

    guard = fleet.host(hosts=zookeeper_proxy.hosts)
    with monkeypatch.context() as patch:
        patch.setattr("pyguard._control.zookeeper.session.Session.put", put)
        assert not guard.breaker("engine").force("open")
        wait_until(lambda: unanswered)
    assert not guard.breaker("engine").force(None)
    fleet.write(*unanswered[0])  # as a frozen server does when it thaws
    zookeeper_proxy.restore()
    fleet.settle(guard)
    assert (guard.breaker("engine").state, fleet.read("overrides/engine")) == ("closed", None)


def test_script_is_not_put_off_by_an_outage_that_is_over(fleet, zookeeper_proxy):
    zookeeper_proxy.cut()
    first = fleet.worker("a", hosts=zookeeper_proxy.hosts)
    assert first.eval("guard.breaker('one').force('open')") is False
    first.exit()
    zookeeper_proxy.restore()
    zookeeper_proxy.delay = 0.04  # a distant ensemble
    assert fleet.worker("a", hosts=zookeeper_proxy.hosts).eval("guard.breaker('two').force('open')")
    assert fleet.children("overrides") == ["one", "two"]


def test_listener_may_make_a_change(fleet, monkeypatch):
    monkeypatch.setattr("pyguard._control.publisher._TIMEOUT_SECONDS", 3600)
    guard = fleet.host()
    guard.breaker("engine", on_change=lambda *_: guard.breaker("other").force("open"))
    fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
    wait_until(lambda: fleet.read("overrides/other"))


def test_pass_that_takes_long_keeps_its_session(fleet, zookeeper_proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.zookeeper.sync_loop._NEW_CLIENT", 2)
    guard = fleet.host(hosts=zookeeper_proxy.hosts)
    connections = zookeeper_proxy.connections
    engine = guard.breaker("engine", on_change=lambda *_: time.sleep(2.1))
    fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
    fleet.settle(guard)
    assert engine.state == "open"
    assert zookeeper_proxy.connections == connections
