import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyguard import Guard, Rule
from pyguard._control.entries import encode
from pyguard._control.redis.store import RedisControlStore
from pyguard._control.zookeeper.store import ZooKeeperStore
from pyguard._state.live_config import read_live_config
from pyguard.middleware import ASGIMiddleware
from tests.control.fleet.hosts import RULES, calls, connected, control_of, rule_names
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


def test_override_that_ended_long_ago_is_withdrawn(fleet):
    fleet.write("overrides/engine", b'{"format": 1, "state": "open", "until": 1000}')
    assert fleet.host().breaker("engine").state == "closed"
    assert (fleet.children("overrides"), fleet.withdrawn()) == ([], ["overrides/engine"])


def test_withdrawal_is_kept_for_a_week(fleet, monkeypatch):
    assert fleet.host().breaker("engine").force(None)
    fleet.host()
    assert fleet.withdrawn() == ["overrides/engine"]
    monkeypatch.setattr("pyguard._control.merge._KEPT_SECONDS", -1)
    assert read_live_config(control_of(fleet.host()))[1] == {}
    assert fleet.withdrawn() == []


def test_change_is_later_than_the_last_though_the_stores_clock_is_behind(fleet):
    ahead = round(time.time()) + 3600
    if fleet.store == "Redis":
        fleet.client.hset(fleet.live, "overrides/engine", ahead * 1000)
    else:
        fleet.write("withdrawn/overrides%2Fengine", b'{"format": 1, "restored": %d}' % ahead)
    assert fleet.host().breaker("engine").force("open")
    assert fleet.version("overrides/engine") == ahead * 1000 + 1
    assert fleet.host().breaker("engine").state == "open"


def test_hosts_that_change_one_entry_at_once_agree(fleet):
    guards = fleet.of(3)
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda n: guards[n].publish(RULES.format(f"r{n}")), range(3)))
    fleet.settle(*guards)
    stored = json.loads(fleet.read("rules"))["rules"][0]["name"]
    assert [rule_names(guard) for guard in guards] == [[stored]] * 3


def test_reset_keeps_the_fleets_entries(fleet):
    guard = fleet.host()
    assert guard.breaker("engine").force("open")
    assert guard.publish(RULES.format("new"))
    guard.reset()
    assert (guard.breaker("engine").state, rule_names(guard)) == ("open", ["new"])


def test_published_rules_reach_every_host_and_outlive_them(fleet, logged):
    rule = Rule("all", rate="1000/second")
    first, second = fleet.of(2, rule)
    assert first.publish(RULES.format("all").replace("1/hour", "0/hour"))
    wait_until(lambda: WSGIClient(second).get("/").status == 429)
    first.close(), second.close()
    wait_until(lambda: len(logged("published rules apply")) == 2)
    client = WSGIClient(third := fleet.host(rule))
    wait_until(lambda: len(logged("published rules apply")) == 3)  # another thread installs them
    assert client.get("/").status == 429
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


def test_rules_of_nearly_a_megabyte_reach_every_host(fleet):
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


def test_changes_made_in_an_outage_hold_on_the_host_and_spread_later(fleet, proxy):
    cut_off, other = fleet.host(hosts=proxy.hosts), fleet.host()
    assert cut_off.breaker("old").force("open")
    proxy.cut()
    wait_until(lambda: not connected(cut_off))
    assert not cut_off.breaker("new").force("open")
    assert not cut_off.breaker("old").force(None)
    assert not cut_off.publish(RULES.format("new"))

    def seen_by(guard):
        return [guard.breaker("new").state, guard.breaker("old").state, *rule_names(guard)]

    assert seen_by(cut_off) == ["open", "closed", "new"]
    assert seen_by(other) == ["closed", "open"]
    proxy.restore()
    wait_until(lambda: seen_by(other) == ["open", "closed", "new"])


def test_change_that_waited_is_superseded_by_a_later_one(fleet, proxy, monkeypatch, logged):
    monkeypatch.setattr("pyguard._control.merge._LATE_SECONDS", 0)
    proxy.cut()
    cut_off = fleet.host(hosts=proxy.hosts, wait=False)
    assert not cut_off.publish(RULES.format("earlier"))
    assert fleet.host().publish(RULES.format("later"))
    proxy.restore()
    wait_until(lambda: rule_names(cut_off) == ["later"])
    assert len(logged("is superseded")) == 1


def test_change_that_waited_does_not_undo_a_later_withdrawal(fleet, proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.merge._LATE_SECONDS", 0)
    proxy.cut()
    cut_off, other = fleet.host(hosts=proxy.hosts, wait=False), fleet.host()
    assert not cut_off.breaker("engine").force("open")
    assert not cut_off.publish(RULES.format("earlier"))
    assert other.breaker("engine").force(None)
    assert other.publish(None)
    assert fleet.withdrawn() == ["overrides/engine", "rules"]
    assert other.breaker("again").force(None)
    time.sleep(0.002)  # versions are whole milliseconds
    assert not cut_off.breaker("again").force("open")
    proxy.restore()
    fleet.settle(cut_off, other)
    for guard in (cut_off, other):
        states = [guard.breaker(name).state for name in ("engine", "again")]
        assert (states, rule_names(guard)) == (["closed", "open"], [])


def test_change_is_not_superseded_by_the_hosts_own_earlier_one(fleet, proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.merge._LATE_SECONDS", 0)
    guard, unanswered = fleet.host(hosts=proxy.hosts), []
    kind = {"ZooKeeper": ZooKeeperStore, "Redis": RedisControlStore}[fleet.store]

    def write(store, writes):
        proxy.cut()
        unanswered.extend(writes)
        raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(kind, "write", write)
        assert not guard.breaker("engine").force("open")
        wait_until(lambda: unanswered)
    assert not guard.breaker("engine").force(None)
    time.sleep(0.002)  # versions are whole milliseconds
    fleet.write("overrides/engine", encode(unanswered[0].content))  # as a frozen server does later
    proxy.restore()
    fleet.settle(guard)
    assert (guard.breaker("engine").state, fleet.read("overrides/engine")) == ("closed", None)


def test_later_of_two_changes_that_waited_wins_whichever_is_sent_first(fleet, proxy, monkeypatch):
    monkeypatch.setattr("pyguard._control.merge._LATE_SECONDS", 0)
    proxy.cut()
    for name in ("earlier", "later"):
        with fleet.host(name=name, hosts=proxy.hosts, wait=False) as guard:
            assert not guard.publish(RULES.format(name))
    guards = [fleet.host(name="earlier"), fleet.host(name="later")]
    wait_until(lambda: [rule_names(guard) for guard in guards] == [["later"]] * 2)


def test_script_is_not_put_off_by_an_outage_that_is_over(fleet, proxy):
    proxy.cut()
    first = fleet.worker("a", hosts=proxy.hosts)
    assert first.eval("guard.breaker('one').force('open')") is False
    first.exit()
    proxy.restore()
    proxy.delay = 0.04  # a distant ensemble
    assert fleet.worker("a", hosts=proxy.hosts).eval("guard.breaker('two').force('open')")
    assert fleet.children("overrides") == ["one", "two"]


def test_listener_may_make_a_change(fleet, monkeypatch):
    monkeypatch.setattr("pyguard._control.publisher._TIMEOUT_SECONDS", 3600)
    guard = fleet.host()
    guard.breaker("engine", on_change=lambda *_: guard.breaker("other").force("open"))
    fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
    wait_until(lambda: fleet.read("overrides/other"))
