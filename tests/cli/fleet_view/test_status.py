"""``status --fleet`` adds up the hosts, and names those whose rules differ."""

import socket

import pytest

from pyguard import Overload, Rule
from tests.cli.fleet_view.conftest import only_redis
from tests.control.fleet.hosts import RULES, calls, connected, rule_names
from tests.control.test_changes import site
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

CLOSED = Rule("closed", path="/closed", rate="0/day")
SLOTS = Rule("slots", path="/slots", concurrency=3)


def differences(view):
    return {it["name"]: it["differences"] for it in view.stats()["hosts"] if it["differences"]}


def test_counts_are_those_of_all_hosts(view):
    guards = [view.host(name, CLOSED, SLOTS, overload=Overload("1s")) for name in "ab"]
    for count, guard in zip((2, 5), guards, strict=True):
        client = WSGIClient(guard)
        client.statuses(count, "/closed")
        view.fleet.callback(client.start("/slots").admitted().finish)
        guard.limiter("sms", "0/day").allow("k")
        view.fleet.enter_context(guard.semaphore("pool", 4).slot())
    stats = view.stats()
    assert (stats["requests"]["served"], stats["requests"]["refused"]) == (2, 7)
    assert stats["refusals"]["closed"]["causes"]["rate"] == 7
    assert stats["limiters"] == {"sms": {"served": 0, "refused": 2}}
    assert stats["slots"]["rules"] == {"slots": {"in_use": 2, "waiting": 0, "limit": 6}}
    pool = stats["semaphores"]["pool"]
    assert (pool["in_use"], pool["limit"]) == (2, 4 if view.fleet.store == "Redis" else 8)
    assert [(it["name"], it["requests"]["refused"]) for it in stats["hosts"]] == [
        ("a", 2),
        ("b", 5),
    ]
    shown = view.run()
    assert shown.row("test") == ["test", "2", "hosts:", "2", "running"]
    assert shown.row("closed")[:5] == ["closed", "0", "7", "rate", "7"]
    assert shown.row("b")[:5] == ["b", "running", "1", "5", "0"]
    assert shown.row("Host")[-3:] == ["CPU", "Memory", "Scale"]


def test_top_keys_are_added_up_and_no_key_is_stored(view):
    rules = CLOSED, Rule("keyed", path="/keyed", rate="0/day", key="header:X-Key")
    guards = [view.host(name, *rules) for name in "ab"]
    for count, guard in zip((2, 5), guards, strict=True):
        WSGIClient(guard).statuses(count, "/closed", peer="192.0.2.7")
        WSGIClient(guard).statuses(count, "/keyed", headers={"X-Key": "s3cret"})
    (own,) = guards[0].stats()["top"]["rules"]["keyed"]["refused"]
    top = view.stats()["top"]["rules"]
    assert top["closed"]["refused"] == [{"key": "192.0.2.7", "count": 7}]
    assert top["keyed"]["refused"] == [{"key": own["key"], "count": 7}]
    assert "s3cret" not in repr(view.stored(guards[0]))
    assert ["closed", "192.0.2.7", "7", "192.0.2.7", "7"] in map(
        str.split, view.run().out.split("\n")
    )


def test_every_counter_of_a_host_is_in_the_totals(view):
    guard = view.host("a", CLOSED, overload=Overload("1s"))
    WSGIClient(guard).statuses(3, "/closed")
    guard.limiter("sms", "1/day").allow("k")
    own, fleet = guard.stats(), view.stats()
    for part in ("requests", "abandoned", "rules", "refusals", "limiters", "blocks"):
        assert fleet[part] == own[part]
    assert fleet["overload"] == {part: own["overload"][part] for part in ("shed", "queue_age")}


def test_breaker_names_the_hosts_on_which_it_is_open(view):
    a, b, _ = (view.host(name, breakers={"engine": {"quorum": 3}}) for name in "abc")
    calls(a.breaker("engine"), 20, fail=True)
    calls(b.breaker("engine"), 4)
    view.fleet.await_votes(1)
    engine = view.stats()["breakers"]["engine"]
    assert (engine["served"], engine["failed"], engine["state"]) == (24, 20, "open")
    assert engine["hosts"] == {"open": ["a"], "half_open": [], "closed": ["b", "c"]}
    shown = view.run()
    assert "open on 1 of 3: a" in shown.out
    assert shown.row("a")[-2:] == ["votes:", "engine"]


def test_command_on_a_host_needs_no_option_and_marks_that_host(view, cli, state_dir):
    view.host("here", name=state_dir.name)
    view.host("there")
    hosts = cli("status", "--fleet", "--json").json["hosts"]
    assert [(it["name"], it["is_this_host"]) for it in hosts] == [("here", True), ("there", False)]


def test_command_says_what_it_needs(cli, make_guard):
    assert "--fleet needs --guard NAME" in cli("status", "--fleet").failure
    assert "--redis URL" in cli("top", "--fleet", "-g", "test").failure
    make_guard()
    assert "so no fleet" in cli("status", "--fleet").failure


def test_fleet_with_no_host_says_so(view):
    assert "No host has reported" in view.run().out
    assert view.fleet.children("") == []


@only_redis
def test_store_that_is_down_is_one_line_with_no_password(view, cli, redis_server):
    redis_server.stop()
    url = redis_server.url.replace("//", "//u:s3cret@")
    failure = cli("status", "--fleet", "-g", "test", "--redis", url).failure
    assert "Redis failed" in failure
    assert "s3cret" not in failure


def test_host_with_other_code_is_named_with_the_setting(view):
    login, extra = Rule("login", rate="5/minute"), Rule("extra", concurrency=1)
    for name in "ab":
        view.host(name, login, CLOSED, breakers={"engine": {"recovery": "1m"}})
    view.host(
        "c", Rule("login", rate="9/minute", shadow=True), extra, breakers={"engine": {"probes": 2}}
    )
    assert differences(view) == {
        "c": [
            'rule "login" has rate "9/minute", where others have "5/minute"',
            'rule "login" has shadow true, where others have false',
            'rule "closed" is missing',
            'rule "extra" is not on the others',
            'breaker "engine" has recovery "5s", where others have "60s"',
        ]
    }
    assert 'Differs: c: rule "closed" is missing' in view.run().out


def test_hosts_of_the_same_code_do_not_differ_whatever_they_have_run(view):
    plans = Rule("plans", rate="1/day", key="header:X-Key", per_key={"s3cret": "9/day"}, when=bool)
    a, b = view.host("a", plans), view.host("b", plans)
    view.host("jobs")
    site(a, name="search")
    b.limiter("sms", "1/day")
    assert a.publish(RULES.format("new"))
    view.fleet.settle(b)
    wait_until(lambda: all(host["published"] for host in view.stats()["hosts"]))
    assert differences(view) == {}
    assert "s3cret" not in repr(view.stored(a))


def test_host_whose_jobs_are_elected_reports_the_rules_of_its_web_workers(view):
    view.host("a", CLOSED)
    view.host("b", name="b")
    view.fleet.host(Rule("closed", path="/closed", rate="1/day"), name="b")
    assert differences(view) == {"b": ['rule "closed" has rate "1/day", where others have "0/day"']}


def test_host_that_cannot_apply_the_published_rules_is_named(view):
    guards = [view.host(name, overload=Overload("1s")) for name in "ab"]
    view.host("c")
    assert guards[0].publish(RULES.format("new") + "\nadaptive = true")
    wait_until(lambda: rule_names(guards[1]) == ["new"])
    assert differences(view) == {"c": ["no published rules apply, where others have some"]}


def test_hosts_of_one_name_are_told_apart(view):
    view.host("web")
    view.host("web")
    assert [name[:4] for name in view.states()] == ["web#", "web#"]


@pytest.mark.parametrize("command", [["status"], ["top", "-n", 1, "-i", 0.05]])
def test_hostname_is_text(view, command, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "[red]web\x1b[2J\udcff")
    guard = view.fleet.host()
    wait_until(lambda: connected(guard))
    assert r"[red]web\x1b[2J\udcff" in view.run(*command).out
