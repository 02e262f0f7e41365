"""Reports pass through every kind of store, are bounded there, and junk costs only itself."""

import json
import random
import zlib
from contextlib import suppress
from io import StringIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kazoo.security import READ_ACL_UNSAFE
from rich.console import Console

from pyguard import Overload, Rule
from pyguard._control import reporter, reports
from pyguard._control.redis import store as redis_store
from pyguard._control.zookeeper import reports as zookeeper_reports
from pyguard._control.zookeeper.store import ZooKeeperStore
from pyguard.cli.fleet import Fleet
from pyguard.cli.fleet_view import survey, watcher
from pyguard.cli.fleet_view.dashboard import FleetDashboard
from pyguard.cli.fleet_view.shapes import read_report
from pyguard.cli.history import History
from tests.cli.fleet_view.conftest import id_of, only_redis, only_zookeeper
from tests.control.fleet.hosts import RULES, connected, rule_names
from tests.control.redis.test_deployments import DEPLOYMENTS
from tests.control.zookeeper.test_access import LOGIN
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

KEY = "pyguard:1:test:reports"
GONE = {"format": 1, "state": "running", "hostname": "gone"}


@only_redis
@pytest.mark.parametrize("kind", DEPLOYMENTS)
def test_every_kind_of_redis_carries_reports(view, kind):
    with DEPLOYMENTS[kind]() as deployment:
        for guard in view.fleet.use(deployment.url).of(2):
            WSGIClient(guard).statuses(2)
        assert view.stats()["requests"]["served"] == 4
        view.fleet.close()


@only_zookeeper
def test_zookeeper_with_a_login_carries_reports(view, monkeypatch):
    WSGIClient(view.fleet.host(auth_data=LOGIN)).statuses(2)
    assert "check the login" in view.run().failure
    monkeypatch.setattr(view.fleet, "hosts", f"svc:s3cr3t%2F%40:@{view.fleet.hosts}")
    assert view.stats()["requests"]["served"] == 2


def test_golden_report_is_read(view):
    stats = {"requests": {"served": 3}, "rules": {"r": {"refused": 2, "later": 1}}, "later": [1]}
    view.plant(1, {"format": 1, "state": "idle", "hostname": "web", "stats": stats, "later": 1})
    found = view.stats()
    assert (found["hosts"][0]["name"], found["requests"]["served"]) == ("web", 3)
    assert found["rules"] == {"r": {"served": 0, "refused": 2, "shadow": 0}}


JUNK = {
    "not compressed": b"{}",
    "not JSON": zlib.compress(b"\xff"),
    "over 1,000,000 bytes": zlib.compress(b" " * 50_000_000),
    "over 64,000 bytes": b"x" * 200_000,
    "format 2": GONE | {"format": 2},
    "state is unknown": GONE | {"state": ["\x1b"]},
    "wrong type": GONE | {"stats": {"rules": []}},
    "out of range": GONE | {"stats": {"overload": {"cpu": float("nan")}}},
}


def test_junk_is_named_and_the_rest_is_counted(view):
    WSGIClient(view.host("web")).statuses(2)
    for number, junk in enumerate(JUNK.values()):
        view.plant(number, junk)
    *junk, _ = (stats := view.stats())["hosts"]
    assert stats["requests"]["served"] == 2
    assert all(why in host["problem"] for why, host in zip(JUNK, junk, strict=True))
    assert view.run().out.count("its report cannot be read") == len(JUNK)


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for name in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[name], (*path, name))


VALUES = st.sampled_from(
    [None, True, 0, -1, 2**64 - 1, 10**400, 1.5, 1e308, "", "\x1b[2J", "auto", [], [[]], {}]
) | st.sampled_from([{"\x1b[2J": {}}, {"\x1b[2J": 1}, [{"key": "\x1b[2J"}], [0] * 40, [1.5]])


@pytest.fixture
def full_report(make_guard):
    rule = Rule("r", rate="1/day", concurrency=2, breaker={"window": 5})
    guard = make_guard(rule, overload=Overload("1s"), semaphores={"pool": {"limit": 2}})
    guard.limiter("sms", "1/day").allow("k")
    WSGIClient(guard).statuses(3)
    return {"state": "running", "hostname": "web"} | guard._parts.report()


@given(data=st.data())
def test_report_with_any_field_damaged_is_refused_or_shown_as_text(full_report, monkeypatch, data):
    damaged = json.loads(json.dumps(full_report | {"clock": full_report["clock"] + 1}))
    *parents, last = data.draw(st.sampled_from(list(paths_in(damaged))[1:]))
    table = damaged
    for name in parents:
        table = table[name]
    table[last] = data.draw(VALUES)
    good = survey.Host("a", "a", "running", 0, read_report(reports.pack(full_report)), [])
    readings = [[good, good._replace(id="b")], [good]]
    with suppress(ValueError):
        readings[1].append(good._replace(id="b", report=read_report(reports.pack(damaged))))
    monkeypatch.setattr(watcher, "find_fleet", lambda *_: Fleet("test", "a", None))
    monkeypatch.setattr(watcher.FleetWatcher, "_hosts", lambda _: readings.pop(0))
    watching, screen = watcher.FleetWatcher(None, None, has_rates=True), StringIO()
    watching.stats()
    stats = watching.stats()
    Console(file=screen, color_system=None).print(
        FleetDashboard(stats), watching.frame(stats, History())
    )
    assert "\x1b" not in screen.getvalue()
    assert json.loads(json.dumps(stats, allow_nan=False))["requests"]["refused"] >= 2


@pytest.mark.parametrize(("rules", "rows"), [(3, 100), (100, 20), (1000, 5), (1500, 0)])
def test_large_report_loses_top_keys_and_keeps_its_counts(full_report, rules, rows):
    draw = random.Random(1).getrandbits
    top = {
        f"r{number}": {"heaviest": [{"key": f"fp:{draw(64):x}", "count": 1} for _ in range(100)]}
        for number in range(rules)
    }
    full_report["stats"] |= {"top": {"rules": top}, "rules": {name: {"served": 1} for name in top}}
    found = read_report(reports.pack(full_report))
    assert (len(found["counters"]["rules"]), found["is_cut"]) == (rules, rows < 100)
    assert len(found["gauges"]["top"]["rules"]["r0"]["heaviest"]) == rows


def test_report_whose_names_alone_are_too_large_keeps_its_requests(full_report):
    draw = random.Random(1).getrandbits
    full_report["stats"]["rules"] = {f"{draw(800):x}": {"served": 1} for _ in range(1000)}
    found = read_report(reports.pack(full_report))
    assert (found["counters"]["rules"], found["counters"]["requests"]["refused"]) == ({}, 2)


def test_host_with_a_thousand_rules_is_counted_in_full(view):
    rules = [Rule(f"rule-{it}", path=f"/{it}", rate=f"{it + 1}/hour") for it in range(1000)]
    view.host("web", *rules)
    stats = view.stats()
    assert (len(stats["rules"]), stats["hosts"][0]["is_cut"]) == (1000, False)


@pytest.fixture
def room_for_two(monkeypatch):
    for module in redis_store, zookeeper_reports:
        monkeypatch.setattr(module, "MAX_HOSTS", 2)
    monkeypatch.setattr(reporter, "_FIRST_RETRY", 0.01)


def test_full_store_drops_the_oldest_host_that_has_gone(view, room_for_two):
    view.plant(1, GONE, age=900)
    view.plant(2, GONE, age=600)
    view.host("web")
    assert [bool(view.stored(f"{number:016x}")) for number in (1, 2)] == [False, True]


def test_host_that_finds_no_room_says_so_once_and_syncs_on(view, room_for_two, logged, impatient):
    first, _ = view.host("a"), view.host("b")
    third = view.fleet.host()
    wait_until(lambda: logged("it has those of"))
    assert first.publish(RULES.format("new"))
    wait_until(lambda: rule_names(third) == ["new"])
    assert (len(logged("is not stored")), view.stored(third), connected(third)) == (1, None, True)
    wait_until(lambda: sorted(view.states().values()) == ["running", "running", "unreported"])


@only_redis
def test_redis_forgets_old_reports_and_junk_fields(view):
    view.plant(1, GONE, age=1900)
    view.plant(2, GONE | {"state": "idle"}, age=80_000, keep=86_400)
    view.plant(3, GONE, age=-100_000)
    view.fleet.client.hset(KEY, mapping={"junk": "x", "a" * 16: "1 2 3", "b" * 16 + ":report": ""})
    guard = view.host("web")
    kept = [
        f"{host}{end}".encode() for host in (f"{2:016x}", id_of(guard)) for end in ("", ":report")
    ]
    assert sorted(view.fleet.client.hkeys(KEY)) == kept
    assert 0 < view.fleet.client.ttl(KEY) <= 86_400
    assert view.states() == {"gone": "idle", "web": "running"}


@only_redis
def test_key_of_another_type_and_a_junk_ask_are_replaced(view):
    view.host("web")
    view.fleet.client.set(KEY, "junk")
    view.fleet.client.hset(view.fleet.votes, "asked", "\n" + "9" * 5000)
    assert view.states() == {"web": "running"}


@only_zookeeper
def test_zookeeper_loses_old_reports_and_keeps_nodes_that_are_not_ours(view, monkeypatch):
    view.plant(1, GONE)
    view.fleet.write("reports/v2.later")
    present = view.host("present")
    assert len(view.fleet.children("reports")) == 3
    monkeypatch.setattr(reporter, "KEEP_SECONDS", 0)
    kept = sorted([f"v1.{id_of(present)}", f"v1.{id_of(view.host('web'))}", "v2.later"])
    wait_until(lambda: view.fleet.children("reports") == kept)
    assert view.states() == {"present": "running", "web": "running"}


@only_zookeeper
def test_host_that_may_not_report_syncs_on(view, logged, monkeypatch):
    monkeypatch.setattr(reporter, "_FIRST_RETRY", 0.01)
    view.fleet.write("overrides")
    view.fleet.write("reports", acl=READ_ACL_UNSAFE)
    guard = view.fleet.host()
    wait_until(lambda: logged("report is not stored in ZooKeeper"))
    assert guard.breaker("engine").force("open")
    assert (connected(guard), logged("is unavailable")) == (True, [])


@only_zookeeper
def test_asking_does_not_make_hosts_read_the_live_config_again(view, monkeypatch):
    view.fleet.settle(view.host("web"))
    view.stats()
    reads, read = [], ZooKeeperStore._read_all
    monkeypatch.setattr(ZooKeeperStore, "_read_all", lambda *its: reads.append(1) or read(*its))
    view.run("top", "--json", "-n", 5, "-i", 0.05)
    assert reads == []
