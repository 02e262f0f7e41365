"""``rules push`` and ``rules clear`` print what they change, and ``--dry-run`` changes nothing."""

import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyguard import Rule
from tests.control.fleet.hosts import connected
from tests.control.test_changes import LOGIN, site, table
from tests.control.test_publish import rule
from tests.support.waiting import wait_until

SAME = ["No setting changes."]


@pytest.fixture
def push(cli, tmp_path):
    """Returns the lines that come before the result."""

    def run(text, *options):
        (tmp_path / "rules.toml").write_text(text)
        result = cli("rules", "push", tmp_path / "rules.toml", *options)
        assert (result.status, result.err) == (0, "")
        return result.out.splitlines()[:-1]

    return run


def test_each_changed_setting_is_printed_and_no_other(push, make_guard):
    make_guard(Rule("login", **LOGIN, when=bool), Rule("other", rate="1/day"))
    text = table("login", 'rate = "2/day"', 'path = "/login"', "shadow = true", "burst = 1")
    assert push(text + "key = false\nwhen = false") == [
        '~ rule "login"',
        "    when: (code) -> (none)",
        '    rate: "5/day" -> "2/day"',
        '    key: ["header:X-User"] -> ["ip"]',
        "    burst: (none) -> 1",
        "    shadow: false -> true",
    ]


def test_push_shows_what_it_undoes_of_the_last_one(push, cli, make_guard):
    make_guard(Rule("login", **LOGIN))
    push(rule("login", "2/day") + rule("old", "1/day", more='path = "/old"'))
    assert push(table("login", "shadow = true") + rule("new", "3/day", more='path = "/new"')) == [
        '~ rule "login"',
        '    rate: "2/day" -> "5/day" (back to the code\'s)',
        "    shadow: false -> true",
        '- rule "old"',
        '    path: ["/old"]',
        '    rate: "1/day"',
        '+ rule "new"',
        '    path: ["/new"]',
        '    rate: "3/day"',
    ]
    assert cli("rules", "clear").out.splitlines()[:3] == [
        '~ rule "login"',
        "    shadow: true -> false (back to the code's)",
        '- rule "new"',
    ]


def test_push_that_changes_no_setting_says_so_and_is_still_published(push, make_guard):
    guard = make_guard(Rule("login", **LOGIN), breakers={"engine": {"recovery": "1m"}})
    text = table("login", 'path = ["/login"]', "cost = 1") + "[breakers.engine]\nrecovery = 60"
    assert push(text + "\nprobes = 2") == SAME
    assert guard.stats()["published"]


def test_views_limiters_breakers_and_semaphores_are_compared(push, make_guard):
    guard = make_guard(Rule("route", breaker={"probes": 3}), semaphores={"pool": {"limit": 6}})
    site(guard, name="search")
    guard.limiter("sms", "5/day", burst=2)
    guard.breaker("engine", recovery="30s")
    text = rule("search", "3/day") + rule("sms", "9/hour") + table("route", "breaker.probes = 4")
    text += '[breakers.engine]\nrecovery = "2m"\nmin_calls = 5\n'
    assert push(text + "[semaphores.pool]\nlimit = false\nper_key = 2") == [
        '~ rule "search"',
        '    rate: "5/day" -> "3/day"',
        '~ limiter "sms"',
        '    rate: "5/day" -> "9/hour"',
        '~ breaker "engine"',
        '    recovery: "30s" -> "120s"',
        "    min_calls: 20 -> 5",
        '~ breaker "route"',
        "    probes: 3 -> 4",
        '~ semaphore "pool"',
        "    limit: 6 -> (none)",
        "    per_key: (none) -> 2",
    ]


def test_name_that_this_host_lacks_is_pointed_out(push, make_guard):
    make_guard(breakers={"engine": {}})
    text = table("view:gone", "shadow = true") + "[breakers.enigne]\nprobes = 1\n"
    assert push(text + "[semaphores.pool]\nlimit = 1")[::2] == [
        '+ rule "view:gone" (no such name on this host)',
        '+ breaker "enigne" (no such name on this host)',
        '+ semaphore "pool" (no such name on this host)',
    ]


def test_per_key_is_counted_by_rate_and_no_key_is_printed(push, make_guard):
    plans = {"s3cret-a": "10/day", "s3cret-b": "10/day", "s3cret-c": "10/day", "s3cret-d": "1/day"}
    make_guard(Rule("api", rate="5/day", key="header:X-Key", per_key=plans))
    keys = 's3cret-a = "99/day", s3cret-b = "99/day", s3cret-c = "10/day", s3cret-d = false'
    text = table("api", f'per_key = {{ {keys}, s3cret-e = "unlimited" }}')
    text += table("view:gone", 'per_key = { s3cret = "1/day" }')
    text += rule(
        "new", "1/day", more='path = "/n"\nkey = "query:k"\nper_key = { s3cret = "2/day" }'
    )
    lines = push(text)
    assert "s3cret" not in repr(lines)
    assert lines[:4] == [
        '~ rule "api"',
        '    per_key, 2 keys: "10/day" -> "99/day"',
        '    per_key, 1 key: "1/day" -> the rule\'s rate',
        '    per_key, 1 key: the rule\'s rate -> "unlimited"',
    ]
    assert '    per_key, 1 key: the rule\'s rate -> "2/day"' in lines
    assert push(text) == SAME
    assert push(text.replace('s3cret = "1/day"', 's3cret = "7/day"')) == [
        '~ rule "view:gone" (no such name on this host)',
        '    per_key, 1 key: "1/day" -> "7/day"',
    ]


def test_many_rates_in_per_key_take_few_lines(push, make_guard):
    make_guard(Rule("api", rate="5/day", key="header:X-Key"))
    lines = push(table("api", *(f'per_key.k{n} = "{n}/day"' for n in range(500))))
    assert (len(lines), lines[-1]) == (22, "    per_key: 480 more changed")


def test_settings_cannot_control_the_terminal(push, make_guard):
    make_guard()
    lines = push('[[rules]]\nname = "r"\nrate = "1/day"\npath = "/a\\u009b2J\\u202e"')
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)


def test_dry_run_changes_nothing_here_or_in_the_store(push, cli, make_guard, redis_server):
    guard = make_guard(Rule("login", **LOGIN), redis=redis_server.url)
    text = rule("login", "2/day") + rule("new", more='per_key = { "192.0.2.1" = "2/day" }')
    planned = push(text, "--dry-run")
    assert (redis_server.client.keys(), list(guard.stats()["rules"])) == ([], ["login"])
    assert push(text) == planned
    assert cli("rules", "clear", "--dry-run").out.endswith("dry run: nothing has changed.\n")
    assert guard.rules[0].rate == "2/day"


def test_dry_run_refuses_what_a_push_would(cli, make_guard, tmp_path):
    make_guard(Rule("login", **LOGIN))
    (file := tmp_path / "rules.toml").write_text(table("login", "queue = 5"))
    assert "needs a wait" in cli("rules", "push", file, "--dry-run").failure


def test_push_compares_with_the_fleets_rules_though_no_worker_has_asked(
    push, make_guard, redis_server, tmp_path
):
    make_guard(Rule("login", **LOGIN), redis=redis_server.url)
    other = make_guard(Rule("login", **LOGIN), redis=redis_server.url, state_dir=tmp_path / "b")
    assert other.publish(rule("login", "2/day"))
    assert push(rule("login", "3/day"), "--dry-run")[1] == '    rate: "2/day" -> "3/day"'


def test_host_that_has_not_reached_zookeeper_says_that_it_may_be_behind(
    cli, make_guard, shared_zookeeper
):
    guard = make_guard(zookeeper=f"{shared_zookeeper.hosts}/{uuid.uuid4().hex}")
    assert "rules last known here" in cli("rules", "clear", "--dry-run").err
    assert "blocks last known here" in cli("blocks").err
    wait_until(lambda: connected(guard))
    assert cli("rules", "clear", "--dry-run").err == cli("blocks").err == ""


VALUES = {
    "rate": ['"5/day"', '"6/day"'],
    "burst": ["false", "2", "3"],
    "shadow": ["true", "false"],
    "headers": ["true", "false"],
    "concurrency": ["false", "4"],
}
CHANGES = st.lists(st.sampled_from([(it, each) for it in VALUES for each in VALUES[it]])).map(dict)


@settings(max_examples=25)
@given(changes=CHANGES)
def test_settings_that_are_printed_are_those_that_a_worker_changes(push, make_guard, changes):
    guard = make_guard(Rule("login", **LOGIN, burst=2))
    (old,) = guard.rules
    lines = push(table("login", *(f"{name} = {value}" for name, value in changes.items())))
    (new,) = guard.rules
    changed = {
        name for name in {*old._given(), *new._given()} if vars(old)[name] != vars(new)[name]
    }
    assert {line.split()[0].rstrip(":") for line in lines[1:]} == changed
