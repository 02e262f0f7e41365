import json
import os
from contextlib import suppress
from unittest import mock

import pytest

from pyguard import ConfigError, Rule
from pyguard._state.live_config import read_live_config
from pyguard.config.breaker import BreakerSettings
from tests.support.clients import WSGIClient
from tests.support.processes import shared_numbers


def rule(name, rate="1/day", more=""):
    return f'[[rules]]\nname = "{name}"\nrate = "{rate}"\n{more}\n'


def served(guard, path="/", **request):
    return WSGIClient(guard).statuses(20, path, **request).count(200)


def fail(breaker, error=OSError):
    with suppress(error), breaker.permit():
        raise error


def test_rules_are_replaced_added_and_withdrawn(make_guard, workers):
    code = (Rule("a", rate="9/day"), Rule("b", rate="9/day"))
    guard = make_guard(*code)
    assert workers.run(lambda: make_guard(*code).publish(rule("c", "3/day") + rule("a"))) is True
    assert guard.rules == (Rule("a", rate="1/day"), code[1], Rule("c", rate="3/day"))
    assert served(guard) == 1
    guard.publish(rule("b", "8/day"))
    assert guard.rules == (code[0], Rule("b", rate="8/day"))
    workers.run(guard.publish, None)
    assert guard.rules == code
    assert list(guard.stats()["rules"]) == ["a", "b"]


@pytest.mark.parametrize("setting", ['priority = "low"', "max_wait = 1"])
def test_limit_of_a_view_cannot_be_published_with_shedding(make_guard, setting):
    with pytest.raises(ConfigError, match="shedding comes before the view is known"):
        make_guard().publish(rule("view:shop.search", more=setting))


@pytest.mark.parametrize(("rate", "left"), [("15/day", 10), ("4/day", 0), ("4/hour", 4)])
def test_tokens_used_are_kept_while_the_period_is(make_guard, rate, left):
    guard = make_guard(Rule("a", rate="10/day"))
    WSGIClient(guard).statuses(5)
    guard.publish(rule("a", rate))
    assert served(guard) == left


def test_request_in_flight_keeps_its_slot_and_gives_it_back(make_guard):
    client = WSGIClient(make_guard(Rule("a", concurrency=5)))
    call = client.start().admitted()
    client.guard.publish('[[rules]]\nname = "a"\nconcurrency = 1')
    assert client.get().status == 503
    assert [call.finish().status, client.get().status] == [200, 200]


@pytest.mark.parametrize("named_first", [True, False])
def test_breaker_takes_published_settings_and_keeps_its_callables(make_guard, named_first):
    guard = make_guard()
    settings = {"min_calls": 1, "ignore": KeyError, "fallback": lambda _: "instead"}
    if named_first:
        guard.breaker("b", **settings)
    guard.publish("[breakers.b]\nmin_calls = 2")
    breaker = guard.breaker("b", **settings)
    for error in KeyError, KeyError, OSError:
        fail(breaker, error)
    assert breaker.state == "closed"
    fail(breaker)
    assert breaker(lambda: "called")() == "instead"


def test_route_breaker_comes_and_goes(make_guard):
    client = WSGIClient(make_guard())
    client.guard.publish('[[rules]]\nname = "a"\nbreaker = { min_calls = 2 }')
    assert client.statuses(3, outcome=500) == [500, 500, 503]
    client.guard.publish(None)
    assert (client.get().status, client.guard.stats()["breakers"]) == (200, {})


@pytest.mark.parametrize("max_keys", [1000, 50_000, 10])
def test_rules_survive_a_restart_which_logs_them(make_guard, caplog, max_keys):
    with make_guard() as guard:
        guard.publish(rule("a", "3/day"))
    caplog.clear()
    guard = make_guard(max_keys=max_keys)
    assert caplog.messages == ['guard "test": published rules apply']
    assert (served(guard), guard.stats()["keys"]["max_keys"]) == (3, max_keys)


def test_rules_that_do_not_suit_a_release_are_ignored_by_it(make_guard, caplog):
    make_guard().publish(rule("Login"))
    code = Rule("login", rate="5/day")
    assert make_guard(code).rules == (code,)
    assert "published rules are ignored" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rule("b") + "[[rules]\n", "line 5"),
        (rule("b") + rule("c", "1/minuet"), 'rule "c".*did you mean "minute"'),
        (rule("b") * 2, "name is taken"),
        (rule("b", more='when = "os.system"'), "when"),
        (rule("b", more='path = "/\udc80"'), "UTF-8"),
        ('[[rules]]\nrate = "1/day"', "needs a name"),
        ("[breakers.b]\nmin_call = 1", 'did you mean "min_calls"'),
        ('[[rule]]\nname = "b"', 'did you mean "rules"'),
        ('name = "other"', 'is for "other"'),
        (b"", "not bytes"),
        ("#" * 1_000_001, "1,000,000 bytes"),
        ("".join(map(rule, range(1000))), "at most 1,000"),
    ],
    ids=lambda value: ascii(value)[-25:],
)
def test_invalid_text_changes_nothing(make_guard, text, message):
    guard = make_guard(Rule("code", rate="9/day"))
    guard.publish(rule("a"))
    before = guard.rules, read_live_config(guard._parts.publisher.control)
    with pytest.raises(ConfigError, match=message):
        guard.publish(text)
    assert (guard.rules, read_live_config(guard._parts.publisher.control)) == before


VALUES = [
    *["0", "1", "-1", "0.5", "nan", "inf", "1e308", "9" * 30, "true", "false", "1979-05-27"],
    *["07:32:00", "[]", "[[]]", "[1]", '["ip", {}]', "{}", "{ a = 1 }", "{ probes = [] }"],
    *map(json.dumps, ["", "\0", "/a/*", "1/day", "5s", "GET", "global", "param:x", "deny"]),
]


@pytest.mark.parametrize("value", VALUES)
def test_any_value_is_applied_or_refused_with_a_reason(make_guard, value):
    texts = [f"[breakers.b]\n{setting} = {value}" for setting in BreakerSettings._fields]
    for setting in ["name", *Rule.__init__.__kwdefaults__]:
        table = {"name": '"a"', "rate": '"9/day"', setting: value}
        texts.append("\n".join(["[[rules]]", *map(" = ".join, table.items())]))
    with make_guard(breakers={"b": {}}) as guard:
        for text in texts:
            with suppress(ConfigError):
                guard.publish(text)
            assert WSGIClient(guard).get().status in (200, 429)


def test_no_password_is_stored_or_logged(make_guard, caplog):
    guard = make_guard()
    guard.publish(f'redis = "redis://:hunter2@cache"\nzookeeper = "u:hunter2@zk"\n{rule("a")}')
    assert "redis, zookeeper cannot change" in caplog.text
    assert "hunter2" not in caplog.text + repr(read_live_config(guard._parts.publisher.control))
    assert served(guard) == 1


def test_new_names_never_crowd_out_those_in_use(make_guard):
    guard = make_guard(Rule("code", rate="9/day"))
    breaker = guard.breaker("b", min_calls=1)
    fail(breaker)
    for number in range(300):
        guard.publish("".join(rule(f"{number}-{each}") for each in range(5)))
    assert (served(guard), breaker.state) == (1, "open")
    assert guard.stats()["breakers"]["b"]["failed"] == 1
    assert len(guard.stats()["rules"]) == 6


def test_request_never_sees_a_mixture(make_guard, workers):
    guard, published = make_guard(), shared_numbers(1)

    def publish():
        while True:
            rate = f"{1_000_000 + published[0]}/day"
            guard.publish(rule("a", rate) + rule("b", rate))
            published[0] += 1

    guard.publish(rule("a", "999999/day") + rule("b", "999999/day"))
    workers.start(publish)
    seen = set()
    while len(seen) < 50:
        first, second = WSGIClient(guard).get().headers["RateLimit-Policy"].split(", ")
        assert first.replace('"a"', '"b"') == second
        seen.add(first)


def test_racing_changes_are_all_kept(make_guard, workers):
    guard = make_guard()

    def make_changes(worker):
        for number in range(20):
            guard.publish(rule(f"{worker}-{number}"))
            guard.breaker(f"{worker}-{number}").force("open")

    workers.race(12, make_changes)
    assert guard.rules[0].name.endswith("-19")
    names = [f"{worker}-{number}" for worker in range(12) for number in range(20)]
    assert [name for name in names if guard.breaker(name).state != "open"] == []


def test_writer_that_lost_a_race_does_not_spoil_the_winner(make_guard):
    control = make_guard()._parts.publisher.control
    assert control.replace_live_config(0, b"winner")
    assert not any(control.replace_live_config(0, b"loser!") for _ in range(20))
    assert control.read_live_config()[1] == b"winner"


def test_damaged_live_config_is_dropped_by_old_and_new_workers_alike(make_guard, caplog):
    guard = make_guard()
    guard.breaker("b").force("open")
    control = guard._parts.publisher.control
    control.replace_live_config(control.read_live_config()[0], b"junk")
    assert [each.breaker("b").state for each in (guard, make_guard())] == ["closed"] * 2
    assert "damaged" in caplog.text
    guard.publish(rule("a"))
    assert served(guard) == 1


def test_worker_that_is_forked_while_rules_are_being_applied_gets_them(make_guard):
    parent, statuses = make_guard(), []
    assert parent.rules == ()

    def fork_first(*tables):  # as if another thread forked just now
        del parent._parts.registry._install_tables
        if (pid := os.fork()) == 0:
            try:
                os._exit(served(parent))
            finally:
                os._exit(99)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        parent._parts.registry._install_tables(*tables)

    parent._parts.registry._install_tables = fork_first
    parent.publish(rule("new"))
    assert statuses == [1]


def test_changes_that_could_not_be_read_are_read_at_a_later_request(make_guard, caplog):
    worker = make_guard()
    assert served(worker) == 20
    make_guard().publish(rule("new"))
    with mock.patch("zlib.decompress", side_effect=OSError("too many open files")):
        assert served(worker) == 20
    assert served(worker) == 1
    assert [record.levelname for record in caplog.records].count("ERROR") == 1
