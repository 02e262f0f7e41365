"""Redis as clouds sell it and teams run it, with the default ``redis_timeout``."""

from functools import partial

import pytest

from pyguard import Rule
from tests.redis.fleet import (
    admitted,
    assert_exact,
    assert_spent,
    buckets,
    decide,
    join,
    spent,
    take_turns,
    wait_until_answered,
)
from tests.redis.hosts import state
from tests.support.clients import WSGIClient
from tests.support.redis import one_node_cluster, partial_cluster, sentinels
from tests.support.twemproxy import twemproxy
from tests.support.waiting import wait_until

__all__ = ["join"]

RULES = Rule("each", rate="2/day"), Rule("all", rate="20/day", key="global")


def assert_two_rules_are_exact(join, url, servers):
    """Clients come one after another, until the bucket that they share is empty."""
    hosts, verdicts = [join(url, *RULES) for _ in range(2)], []
    for number in range(14):
        for host in hosts * 2:
            request = partial(WSGIClient(host).get, peer=f"192.0.2.{number}")
            verdicts.append(decide(host, lambda get=request: get().status == 200))
            # A refused request's tokens go back a round trip later, and the next must find them.
            wait_until(lambda: spent(servers, "all") == admitted(verdicts))
        assert admitted(its := verdicts[-4:]) <= 2 + sum(each.has_missed for each in its)
    assert_exact(verdicts, 20)
    assert sum(len(buckets(server, "all")) for server in servers) == 1
    assert_spent(servers, hosts, each=admitted(verdicts), all=admitted(verdicts))


@pytest.mark.parametrize("forbid_slots", [False, True])
def test_cluster_behind_one_endpoint(join, forbid_slots):
    with one_node_cluster(forbid_slots=forbid_slots) as node:
        node.proxy.round_trip = 0.002
        assert_two_rules_are_exact(join, node.proxy.url, [node])


@pytest.mark.parametrize("password", [None, "s3cret"])
def test_twemproxy_keeps_a_global_bucket_on_one_shard(join, password):
    with twemproxy(size=3, password=password) as group:
        assert_two_rules_are_exact(join, group.url, group.shards)
        assert sum(bool(buckets(shard, "each")) for shard in group.shards) > 1


@pytest.fixture(scope="module")
def four():
    with partial_cluster(proxied=True) as group:
        for node in group.nodes:
            node.proxy.round_trip = 0.002
        yield group


@pytest.fixture
def group(four):
    yield four
    for node in four.nodes:
        node.proxy.restore()
        node.client.flushall()


def test_cluster_by_a_plain_url_of_one_node(join, group):
    assert_two_rules_are_exact(join, group.nodes[1].proxy.url, group.nodes)


def keys_by_node(group, host):
    """A key of the limiter "l" that each primary holds. Each has had one token."""
    found = {}
    for number in range(200):
        before = [spent([node], "l") for node in group.nodes]
        assert host.limiter("l", "9/day").allow(number)
        wait_until(lambda n=number: spent(group.nodes, "l") == n + 1)
        after = [spent([node], "l") for node in group.nodes]
        found.setdefault(next(i for i in range(4) if after[i] > before[i]), number)
        if len(found) == 4:
            return [found[i] for i in range(4)]
    raise AssertionError("some primary has no key")


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_only_a_failed_primarys_keys_go_local_and_are_written_back(join, group, fault):
    hosts = [join(group.url) for _ in range(2)]
    lost, *others = keys_by_node(group, hosts[0])
    before = spent(group.nodes, "l")
    getattr(group.nodes[0].proxy, fault)()
    for host in hosts:
        wait_until(lambda h=host: h.limiter("l", "9/day").peek(lost) and state(h)["in_outage"])

    def strict(key):
        return [host.limiter("l", "9/day", on_outage="deny").allow(key) for host in hosts]

    assert strict(lost) == [False, False]
    timeouts = sum(state(host)["timeouts"] for host in hosts)
    passed = sum(sum(strict(key)) for key in others)
    assert passed >= 6 - (sum(state(host)["timeouts"] for host in hosts) - timeouts)
    assert all(host.limiter("l", "9/day").allow(lost) for host in hosts * 2)
    group.nodes[0].proxy.restore()
    wait_until_answered(*hosts)
    assert_spent(group.nodes, hosts, l=before + passed + 4)


def test_host_that_starts_while_a_primary_has_failed_uses_the_others(make_guard):
    with partial_cluster() as group:
        group.fail(group.nodes[0])
        host = make_guard(redis=group.url, clock=None)
        limiter, keys = host.limiter("l", "1/day", on_outage="deny"), iter(range(10**6))
        wait_until(
            lambda: limiter.allow(next(keys)) and all(buckets(n, "l") for n in group.nodes[1:])
        )
        wait_until(lambda: state(host)["in_outage"])


@pytest.mark.parametrize("primary_dies", [False, True])
def test_sentinel_failover_keeps_buckets_and_what_was_spent_meanwhile(join, primary_dies):
    with sentinels(proxied=True) as group:
        old, new = group.primary, group.replica
        old.proxy.round_trip = new.proxy.round_trip = 0.002
        hosts = [join(group.url) for _ in range(2)]

        def allow(host):
            return host.limiter("l", "10/day").allow("ann")

        verdicts = take_turns(hosts, allow, 2)
        assert_spent([new], [], l=4)
        if primary_dies:
            old.stop()
            wait_until(lambda: all(state(host)["in_outage"] for host in hosts))
            verdicts += take_turns(hosts, allow, 1)
        group.fail_over()
        for number, host in enumerate(hosts):
            limiter = host.limiter(f"moved{number}", "100000/day")
            wait_until(lambda it=limiter: it.allow() and buckets(new, it.name))
        wait_until_answered(*hosts)
        assert_spent([new], [], l=admitted(verdicts))
        assert_exact(verdicts + take_turns(hosts, allow, 5), 10)
