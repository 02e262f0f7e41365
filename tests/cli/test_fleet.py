"""The command reaches a fleet through Redis alone, whether or not a worker is calling it."""

import socket

import pytest

from pyguard import Rule
from tests.control.fleet.hosts import calls, connected
from tests.support.waiting import wait_until

DAILY = Rule("daily", rate="2/day")


@pytest.fixture
def host(make_guard, redis_server, tmp_path):
    def make(name=None):
        state_dir = name and tmp_path / name
        return make_guard(
            DAILY, breakers={"engine": {}}, redis=redis_server.url, state_dir=state_dir
        )

    return make


@pytest.mark.parametrize("service", ["in use", "unused", "stopped"])
def test_changes_reach_every_host(cli, host, tmp_path, service):
    here, there = host(), host("other")
    if service == "in use":
        wait_until(lambda: connected(here))
    elif service == "stopped":
        here.close()
    (file := tmp_path / "rules.toml").write_text('[[rules]]\nname = "daily"\nrate = "0/day"\n')
    for command, expected in [
        (("rules", "push", file), ("0/day", "closed")),
        (("breaker", "open", "engine"), ("0/day", "open")),
        (("rules", "clear"), ("2/day", "open")),
    ]:
        assert cli(*command, "--stopped").out.endswith("on every host.\n")
        wait_until(lambda its=expected: (there.rules[0].rate, there.breaker("engine").state) == its)


def test_change_is_sent_though_a_job_that_has_just_ended_was_connected(cli, host, redis_server):
    host()._parts.publisher.control.set_connected(True)
    assert cli("breaker", "open", "engine").out.endswith("on every host.\n")
    assert redis_server.client.hexists("pyguard:1:test:live", "overrides/engine")


def test_show_has_the_fleets_rules_though_no_worker_has_asked(cli, host, redis_server):
    host()
    assert host("other").publish('[[rules]]\nname = "daily"\nrate = "0/day"\n')
    assert cli("rules", "show", "--json").json["rules"][0]["rate"] == "0/day"
    redis_server.stop()
    shown = cli("rules", "show")
    assert (shown.status, "0/day" in shown.out, "last known here" in shown.err) == (0, True, True)


def test_change_that_redis_has_not_stored_fails(cli, host, redis_server):
    redis_server.stop()
    guard = host()
    wait_until(lambda: guard.stats() and guard._parts.publisher.control.unavailable)
    assert "this host only: Redis has not" in cli("breaker", "open", "engine").failure
    assert guard.breaker("engine").state == "open"


def test_status_names_the_hosts_and_their_votes(cli, host, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "web-1")
    here = host()
    assert cli("status", "--hosts", "--json").json["fleet"] == []
    wait_until(lambda: connected(here))
    monkeypatch.setattr(socket, "gethostname", lambda: "web 2")
    calls(host("other").breaker("engine", recovery="1h"), 20, fail=True)
    wait_until(lambda: cli("status", "--json").json["breakers"]["engine"]["votes"] == 1)
    assert cli("status", "--hosts", "--json").json["fleet"] == [
        {"hostname": "web 2", "is_this_host": False, "votes": ["engine"]},
        {"hostname": "web-1", "is_this_host": True, "votes": []},
    ]
    assert 'pyguard_breaker_votes{breaker="engine",guard="test"} 1.0' in cli("metrics").out
