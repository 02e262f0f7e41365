"""The two hashes are a stored format. The golden values must stay, and junk costs only itself."""

import re
import socket

import pytest

from pyguard._control.redis import store
from tests.control.fleet.hosts import RULES, calls, connected, control_of, rule_names
from tests.control.zookeeper.test_nodes import JUNK, JUNK_OVERRIDES, JUNK_RULES
from tests.support.waiting import wait_until

DAY = 86_400


def fields(fleet, key):
    """With each time replaced by T, and each host's id by H."""
    found = [b"%b=%b" % pair for pair in fleet.client.hgetall(key).items()]
    return sorted(
        re.sub(r"\b\d{13}\b", "T", re.sub("[0-9a-f]{16}", "H", it.decode())) for it in found
    )


def test_golden_fields_are_written(fleet, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "web 1")
    guard = fleet.host()
    calls(guard.breaker("a/b é"), 20, fail=True)
    assert guard.breaker("c d").force("closed")
    assert guard.publish(None)
    fleet.await_votes(1)
    assert fields(fleet, fleet.live) == [
        'overrides/c d=T {"format": 1, "state": "closed", "until": null}',
        "revision=T",
        "root=T",
        "rules=T",
    ]
    assert fields(fleet, fleet.votes) == [
        "H=T web%201 a%2Fb%20%C3%A9",
        "counted=T H",
        "tally=1\nH a%2Fb%20%C3%A9",
    ]
    assert 89 * DAY < fleet.client.ttl(fleet.live) <= 90 * DAY
    assert 0 < fleet.client.ttl(fleet.votes) <= 10


def test_fleet_that_has_changed_nothing_stores_no_live_config(fleet):
    fleet.host()
    assert not fleet.client.exists(fleet.live)


def test_polls_keep_the_live_config_from_expiring(fleet):
    assert fleet.host().publish(RULES.format("new"))
    fleet.client.expire(fleet.live, DAY)
    wait_until(lambda: fleet.client.ttl(fleet.live) > 89 * DAY)


def test_poll_that_finds_no_change_is_small_and_reads_no_entry(fleet, monkeypatch):
    guard, replies, run = fleet.host(), [], store.Client.run
    assert guard.publish(RULES.format("new"))
    calls(guard.breaker("engine"), 20, fail=True)
    fleet.await_votes(1, guard)

    def note(client, script, keys, arguments):
        replies.append(run(client, script, keys, arguments))
        assert len(keys) == 1
        return replies[-1]

    monkeypatch.setattr(store.Client, "run", note)
    wait_until(lambda: len(replies) >= 10)
    assert max(map(len, replies[:10])) < 40


@pytest.mark.parametrize("key", ["live", "votes"])
def test_key_of_another_type_is_replaced(fleet, key):
    first, second = fleet.of(2)
    assert first.publish(RULES.format("kept"))
    fleet.client.set(getattr(fleet, key), "junk")
    wait_until(lambda: fleet.client.type(getattr(fleet, key)) == b"hash")
    calls(first.breaker("engine"), 20, fail=True)
    wait_until(lambda: second.breaker("engine", quorum=1).state == "open")
    newcomer = fleet.host()
    wait_until(lambda: rule_names(newcomer) == ["kept"])


@pytest.mark.parametrize(
    ("path", "junk"), [("overrides/engine", JUNK_OVERRIDES), ("rules", JUNK_RULES)]
)
def test_junk_is_logged_once_and_the_last_good_entry_stays(fleet, logged, path, junk):
    guard = fleet.host()
    assert guard.breaker("engine").force("open")
    assert guard.publish(RULES.format("good"))
    for count, (data, reason) in enumerate(JUNK + junk, 1):
        fleet.write(path, data)
        fleet.settle(guard)
        assert len(logged("is ignored")) == count, data[:80]
        assert path in logged("is ignored")[-1]
        assert reason in logged("is ignored")[-1]
        assert (guard.breaker("engine").state, rule_names(guard)) == ("open", ["good"])


@pytest.mark.parametrize("junk", [b"", b"-1", b"1e999", b"nan", b"9" * 40, b"9" * 15, b"1 \n\xff"])
def test_junk_in_any_field_stops_no_change_or_vote(fleet, junk):
    live = [
        "root",
        "revision",
        "rules",
        "overrides/forced",
        b"overrides/\xff",
        "x" * 5000,
        "blocks/a",
    ]
    fleet.client.hset(fleet.live, mapping=dict.fromkeys(live, junk))
    fleet.client.hset(fleet.votes, mapping=dict.fromkeys(["tally", "counted", "0" * 16, "x"], junk))
    first, second = fleet.of(2)
    for name, state in [("one", "open"), ("two", "closed")]:
        assert first.publish(RULES.format(name))
        assert first.breaker("forced").force(state)
        wait_until(lambda name=name: rule_names(second) == [name])
        wait_until(lambda state=state: second.breaker("forced").state == state)
    calls(first.breaker("engine"), 20, fail=True)
    wait_until(lambda: second.breaker("engine", quorum=1).state == "open")
    assert fleet.client.hget(fleet.live, "blocks/a") == junk  # a later release's, perhaps


def test_junk_tally_is_counted_again(fleet):
    fleet.of(2)
    fleet.client.hset(fleet.votes, mapping={"tally": b"\xff\n\n"})
    guard = fleet.host()
    wait_until(lambda: control_of(guard).hosts == 3)


def test_huge_field_costs_only_itself(fleet, logged):
    fleet.write("overrides/huge", b"x" * 20_000_000)
    fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
    guard = fleet.host()
    assert (connected(guard), guard.breaker("engine").state) == (True, "open")
    assert len(logged("over 4,096 bytes")) == 1


def test_change_to_one_block_sends_a_host_only_its_page(fleet):
    guard = fleet.host()
    wait_until(lambda: guard.block([f"11.0.{n // 256}.{n % 256}" for n in range(5000)]))
    fleet.settle(guard)
    before = fleet.client.info("stats")["total_net_output_bytes"]
    wait_until(lambda: guard.block("203.0.113.7"))
    fleet.settle(guard)
    sent = fleet.client.info("stats")["total_net_output_bytes"] - before
    assert sent < sum(map(len, fleet.client.hvals(fleet.live))) / 2
