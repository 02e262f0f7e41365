"""Live config and votes pass through every kind of Redis, and survive its faults."""

import itertools
import re
from contextlib import contextmanager

import pytest

from pyguard import Guard
from pyguard._control import sync_loop
from tests.control.fleet.hosts import RULES, calls, connected, control_of, rule_names
from tests.control.zookeeper.test_outages import assert_all_flows
from tests.support import redis as servers
from tests.support.lua54 import lua54
from tests.support.servers import ROOT
from tests.support.twemproxy import twemproxy
from tests.support.waiting import wait_until


@contextmanager
def with_the_manuals_acl():
    rights = re.search(r"`(~pyguard:\* [^`]+)`", (ROOT / "docs/guide/fleet.md").read_text())[1]
    with servers.RedisServer(f"user svc on >s3cr3t {rights}") as server:
        server.url = server.url.replace("//", "//svc:s3cr3t@")
        yield server


DEPLOYMENTS = {
    "acl": with_the_manuals_acl,
    "cluster": servers.cluster,
    "endpoint": lambda: servers.one_node_cluster(forbid_slots=True),
    "twemproxy": twemproxy,
    "lua54": lua54,
}


@pytest.mark.parametrize("kind", DEPLOYMENTS)
def test_all_flows(fleet, kind):
    with DEPLOYMENTS[kind]() as deployment:
        first, second = fleet.use(deployment.url).of(2)
        assert_all_flows(first, second)
        assert second.publish(None)
        wait_until(lambda: rule_names(first) == [])
        fleet.close()


@pytest.mark.parametrize("round_trip", [0.002, 0.02, 0.08])
def test_all_flows_at_a_distance_with_the_defaults(fleet, redis_proxy, monkeypatch, round_trip):
    monkeypatch.setattr(sync_loop, "_PASS", 1.0)
    redis_proxy.round_trip = round_trip
    assert_all_flows(*fleet.of(2, hosts=redis_proxy.url, redis_timeout=0.1))


def test_all_flows_after_a_failover(fleet, redis_sentinels):
    first, second = fleet.use(redis_sentinels.url).of(2)
    assert first.breaker("engine").force("open")
    wait_until(lambda: redis_sentinels.replica.client.exists(fleet.live))
    redis_sentinels.primary.stop()
    redis_sentinels.fail_over()
    assert_all_flows(first, second)
    assert second.breaker("engine").state == "open"
    fleet.close()


def test_all_flows_over_tls(fleet, redis_tls, certificate):
    files = f"ssl_ca_certs={certificate}&ssl_certfile={certificate}"
    assert_all_flows(*fleet.use(f"rediss://{servers.HOST}:{redis_tls.spare_port}?{files}").of(2))
    fleet.close()


def test_all_flows_while_the_slot_of_the_live_config_moves(fleet, redis_cluster, logged):
    first, second = fleet.use(redis_cluster.url).of(2)
    assert first.breaker("engine").force("open")
    source = redis_cluster.owner(key := fleet.live.encode())
    target = next(node for node in redis_cluster.nodes if node is not source)
    for step in (redis_cluster.begin_move, redis_cluster.end_move):
        step(key, source, target)
        assert_all_flows(first, second)
    assert (second.breaker("engine").state, logged("lost its data")) == ("open", [])
    fleet.close()


def test_live_config_needs_only_its_own_primary(fleet):
    with servers.partial_cluster() as cluster:

        def owners(name):
            return [cluster.owner(f"pyguard:1:{name}:{key}".encode()) for key in ("live", "votes")]

        def host():
            return fleet.enter_context(Guard(name, **fleet.use(cluster.url).options()))

        names = map("test{}".format, itertools.count())
        live, votes = owners(name := next(it for it in names if len(set(owners(it))) == 2))
        first, second = host(), host()
        cluster.fail(next(node for node in cluster.nodes if node not in (live, votes)))
        assert_all_flows(first, second)

        live.command("CONFIG", "SET", "cluster-node-timeout", 3_600_000)  # it will be a minority
        votes.stop()
        wait_until(lambda: first.publish(RULES.format("kept")))
        guards = [first, second, host()]
        wait_until(lambda: all(rule_names(guard) == ["kept"] for guard in guards))

        live.stop()
        assert not first.breaker("engine").force("open")
        assert [rule_names(guard) for guard in guards] == [["kept"]] * 3
        fleet.close()


def test_new_host_takes_the_live_config_from_a_full_redis(fleet, redis_server):
    assert fleet.host().publish(RULES.format("kept"))
    redis_server.command("CONFIG", "SET", "maxmemory", 1)
    newcomer = fleet.host(wait=False)
    wait_until(lambda: rule_names(newcomer) == ["kept"])


def test_hosts_follow_a_stale_replica_or_a_backup_and_say_so(fleet, logged):
    guards = fleet.of(2)
    assert guards[0].publish(RULES.format("older"))
    backup = fleet.client.dump(fleet.live)
    assert guards[0].publish(RULES.format("newer"))
    wait_until(lambda: rule_names(guards[1]) == ["newer"])
    fleet.client.restore(fleet.live, 0, backup, replace=True)
    wait_until(lambda: [rule_names(guard) for guard in guards] == [["older"]] * 2)
    wait_until(lambda: len(logged("gone back to older live config")) == 2)
    assert_all_flows(*guards)


def test_live_config_and_votes_outlive_a_restart_and_the_outage_is_logged_once(
    fleet, redis_server, logged
):
    guard = fleet.host(redis_timeout=0.1)
    assert guard.limiter("sms", "5/day").allow()
    assert guard.publish(RULES.format("kept"))
    calls(guard.breaker("engine"), 20, fail=True)
    redis_server.stop()
    wait_until(lambda: control_of(guard).unavailable and logged("is unavailable"))
    assert not guard.breaker("forced").force("open")
    redis_server.start()
    wait_until(lambda: connected(guard) and logged("is back"))
    newcomer = fleet.host()
    assert (rule_names(newcomer), newcomer.breaker("forced").state) == (["kept"], "open")
    wait_until(lambda: newcomer.breaker("engine", quorum=1).state == "open")
    assert logged("Redis's live config") == []


def test_failure_that_buckets_do_not_share_is_logged(fleet, redis_server, logged, monkeypatch):
    monkeypatch.setattr(sync_loop, "_UNREPORTED", 0.1)
    redis_server.command("ACL", "SETUSER", "default", "-hlen")
    guard = fleet.host(wait=False)
    wait_until(lambda: logged("Redis's live config is unavailable"))
    assert not guard.breaker("engine").force("open")
    redis_server.command("ACL", "SETUSER", "default", "+hlen")
    wait_until(lambda: logged("Redis's live config is back"))
    assert len(logged("Redis's live config")) == 2
    assert fleet.children("overrides") == ["engine"]


@pytest.mark.parametrize("rights", [["-@hash"], ["resetkeys", "~pyguard:1:test:*:*", "~*:hosts"]])
def test_host_that_an_acl_keeps_out_limits_as_ever_and_seldom_tries_again(
    fleet, redis_server, monkeypatch, rights
):
    monkeypatch.setattr(sync_loop, "_REFUSED_PASSES", 100_000)
    failures = []

    def note(_, failure):
        if failure.needs_a_person and failure.cause.endswith("check the ACL of its user"):
            failures.append(failure)

    monkeypatch.setattr(sync_loop.OutageLog, "failed", note)
    redis_server.command("ACL", "SETUSER", "default", *rights)
    guard = fleet.host(wait=False)
    assert [bool(guard.limiter("sms", "1/day").allow()) for _ in range(2)] == [True, False]
    assert not guard.breaker("engine").force("open")  # it waits for ten passes
    wait_until(lambda: failures)
    assert len(failures) <= control_of(guard).changes + 1
    assert (guard.breaker("engine").state, guard.stats()["redis"]["outages"]) == ("open", 0)


def test_guard_with_both_stores_uses_zookeeper(fleet, zookeeper_fleet):
    guard = fleet.host(zookeeper=zookeeper_fleet.options()["zookeeper"])
    assert guard.breaker("engine").force("open")
    assert zookeeper_fleet.children("overrides") == ["engine"]
    assert not fleet.client.exists(fleet.live, fleet.votes)
