"""Nodes are a stored format, which other releases read and write. The golden values must stay."""

import os
import re
import socket
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard._control.zookeeper import nodes
from tests.control.fleet.hosts import RULES, calls, connected, rule_names
from tests.support.waiting import wait_until

FUTURE = {"time": lambda: 4_000_000_000.25}


@given(st.text(" %./\0\n2Faé\ufff0😀", min_size=1))
def test_every_name_is_one_plain_part_of_a_path(name):
    assert re.fullmatch(r"[\w%~-]+", nodes.segment(name), re.ASCII)
    assert nodes.parse_vote(nodes.vote_node(nodes.host_node(1), name)) == (nodes.host_node(1), name)


def test_golden_nodes_are_written(fleet, monkeypatch):
    guard = fleet.host()
    calls(guard.breaker("a/b.é"), 20, fail=True)
    guard.breaker("c d").force("closed")
    guard.breaker("engine")
    guard.publish('[[rules]]\nname = "é"\nrate = "5/second"\n[breakers.engine]\nquorum = 1')
    with monkeypatch.context() as patch:
        patch.setattr("pyguard._control.publisher.time", SimpleNamespace(**vars(time) | FUTURE))
        guard.breaker("timed").force("open", duration="1m")
    fleet.await_votes(1)

    (host,) = fleet.children("hosts")
    about = f'{{"format": 1, "hostname": "{socket.gethostname()}", "pid": {os.getpid()}}}'
    assert re.fullmatch(r"v1\.[0-9a-f]{16}", host)
    assert fleet.client.get_children(fleet.chroot) == ["pyguard-test"]
    parents = ["hosts", "overrides", "reports", "rules", "votes"]
    assert sorted(fleet.client.get_children(fleet.root)) == parents
    for path, is_ephemeral, content in [
        (f"hosts/{host}", True, about),
        (f"votes/{host}.a%2Fb%2E%C3%A9", True, about),
        ("overrides/c%20d", False, '{"format": 1, "state": "closed", "until": null}'),
        ("overrides/timed", False, '{"format": 1, "state": "open", "until": 4000000060.25}'),
        (
            "rules",
            False,
            '{"format": 1, "rules": [{"name": "é", "rate": "5/second"}, '
            '{"name": "view:#changes", "concurrency": 1, "methods": "v1.%7B%7D"}], '
            '"breakers": {"engine": {"quorum": 1}}}',
        ),
    ]:
        data, stat = fleet.client.get(f"{fleet.root}/{path}")
        assert (data.decode(), bool(stat.ephemeralOwner)) == (content, is_ephemeral)


def test_golden_nodes_are_read(fleet):
    fleet.write("hosts/v1.0123456789abcdef", ephemeral=True)
    fleet.write("votes/v1.0123456789abcdef.a%2Fb", ephemeral=True)
    fleet.write("overrides/c%20d", b'{"format": 1, "state": "open", "until": 4000000000}')
    rules = b'{"format": 1, "rules": [{"name": "r", "rate": "5/second"}], "breakers": {"a/b": %s}}'
    fleet.write("rules", rules % b'{"quorum": 1}')
    guard = fleet.host()
    assert rule_names(guard) == ["r"]
    assert guard.breaker("c d").state == "open"
    wait_until(lambda: guard.breaker("a/b").state == "open")


def test_golden_root():
    assert nodes.root_of("/apps", "scan.api/v2") == "/apps/pyguard-scan%2Eapi%2Fv2"


JUNK = [
    (b"", "not JSON"),
    (b"\xff\xfe\x00", "not JSON"),
    (b"[" * 4000, "not JSON"),
    (b"[1]", "no format number"),
    (b'{"format": true}', "no format number"),
    (b'{"format": 2, "state": "closed"}', "has format 2"),
]
JUNK_OVERRIDES = [
    (b" " * 5000, "over 4,096 bytes"),
    (b'{"format": 1, "state": ["closed"]}', '"state"'),
    (b'{"format": 1, "state": "closed", "until": NaN}', '"until"'),
    (b'{"format": 1, "state": "closed", "until": true}', '"until"'),
]
JUNK_RULES = [
    (b" " * 1_000_001, "over 1,000,000 bytes"),
    (b'{"format": 1, "redis": "x"}', "holds more than"),
    (b'{"format": 1, "rules": [1]}', "[[rules]]"),
    (b'{"format": 1, "rules": [{}]}', "name"),
    (b'{"format": 1, "rules": [{"name": ["r"]}]}', "name"),
    (b'{"format": 1, "rules": [{"name": "\\ud800", "rate": "1/second"}]}', "name"),
    (b'{"format": 1, "rules": [{"name": "r", "rate": "1/minuet"}]}', "minute"),
    (b'{"format": 1, "rules": [{"name": "r", "self": 1}]}', "self"),
    (b'{"format": 1, "rules": [{"name": "r", "when": "os.abort"}]}', "when"),
    (b'{"format": 1, "breakers": {"b": {"fallback": "os.abort"}}}', "fallback"),
]


@pytest.mark.parametrize(
    ("path", "junk"), [("overrides/engine", JUNK_OVERRIDES), ("rules", JUNK_RULES)]
)
def test_junk_is_logged_once_and_the_last_good_entry_stays(fleet, logged, path, junk):
    guard = fleet.host()
    guard.breaker("engine").force("open")
    guard.publish(RULES.format("good"))
    for count, (data, reason) in enumerate(JUNK + junk, 1):
        fleet.write(path, data)
        fleet.settle(guard)
        assert len(logged("is ignored")) == count, data[:80]
        assert path in logged("is ignored")[-1]
        assert reason in logged("is ignored")[-1]
        assert (guard.breaker("engine").state, rule_names(guard)) == ("open", ["good"])


def test_strange_children_count_for_nothing(fleet, logged):
    strange = ["hosts/junk", "hosts/v2.0123456789abcdef", "votes/v2.0123456789abcdef.engine"]
    strange += ["votes/engine", "overrides/%zz", "overrides/%FF"]
    for path in [*strange, "votes/v1.0123456789abcdef.engine"]:  # the last is of no live host
        fleet.write(path)
    guard = fleet.host()
    engine = guard.breaker("engine", quorum=1)
    fleet.settle(guard)
    assert (engine.state, guard.stats()["zookeeper"]["hosts"]) == ("closed", 1)
    assert [len(logged(f'"{path}" is ignored')) for path in strange] == [1] * len(strange)


def test_heap_of_junk_does_not_flood_the_log(fleet, logged):
    for n in range(100):
        fleet.write(f"votes/{n}")
    fleet.settle(fleet.host())
    assert len(logged("is ignored")) == 20


def test_node_that_cannot_be_removed_stops_nothing_else(fleet):
    fleet.write("overrides/old", b'{"format": 1, "state": "open", "until": 1000}')
    fleet.write("overrides/old/child")
    fleet.settle(fleet.host())


def test_tree_that_is_deleted_grows_again(fleet):
    guard = fleet.host()
    calls(guard.breaker("engine"), 20, fail=True)
    fleet.await_votes(1)
    fleet.lose_tree()
    fleet.await_votes(1, guard)
    assert len(fleet.children("hosts")) == 1
    assert connected(guard)
