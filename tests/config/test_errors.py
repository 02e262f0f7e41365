"""A bad setting fails at start-up, and the message says where it is and what is wrong."""

import functools
import itertools
import math
from collections import deque
from datetime import timedelta

import pytest

from pyguard import ConfigError, Guard, Rule


async def coroutine(request): ...


def generator(request):
    yield


async def async_generator(request):
    yield


class AsyncCallable:
    async def __call__(self, request): ...


def assert_rejected(make, start, reason):
    with pytest.raises(ConfigError) as caught:
        make()
    message = str(caught.value)
    assert message.startswith(start)
    assert reason in message
    assert len(message) < 500
    assert message.isprintable()


def cases(*rows):
    """Each row is a setting, the reason given, and the values that get it."""
    return [
        pytest.param(setting, value, reason, id=f"{setting}-{row}-{number}")
        for row, (setting, reason, *values) in enumerate(rows)
        for number, value in enumerate(values)
    ]


NOT_COUNTS = (-1, 1.5, "2", True, 10**15, 10**5000)
RATES = [
    ("rate", 'did you mean "minute"?', "10/minuet"),
    ("rate", "use one of microsecond", "10/x", "10/mss"),
    ("rate", "write a rate such as", "", ";", "10", "ten/s", "/s", 10, ["1/s"]),
    ("rate", "at most 500 characters", "1/s;" * 200),
    ("rate", "write a time such as", "10/5", "10/-1s", "10/s/s", "10/1e3s"),
    ("rate", "whole number", "-1/s", "0.5/s", "1,5/s", "1.000/s"),
    ("rate", "count must be at most", f"{10**15}/day"),
    ("rate", "period must be", "10/0s", "1/0.5us", "1/11 years"),
    ("rate", "same period", "1/minute; 2/60s"),
    ("rate", "at most 8 rates", ";".join(f"1/{n}s" for n in range(1, 10))),
    ("rate", "too fast", "999,999,999,999/s"),
    ("burst", "whole number from 1", 0, *NOT_COUNTS),
]
BREAKER = [
    ("failure_rate", "share from 0 to 1", 50, -0.1, math.nan, "0.5", True, None),
    *((name, "whole number from 1", 0, *NOT_COUNTS) for name in ("min_calls", "concurrency")),
    *((name, "from 1 to 1,000,000", 0, 10**7, None) for name in ("probes", "successes")),
    *((name, "must be from 0.0", 0, "31 days") for name in ("window", "recovery", "slow")),
    ("ignore", "exception classes", KeyError(), "KeyError", [KeyError, int]),
    ("on_change", "arguments (name, old, new)", lambda state: None),
]


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    cases(
        *RATES,
        ("rate", "limits nothing", None),
        ("path", 'starts with "/"', "", "login", 5, ["/a", None]),
        ("path", "must not be empty", []),
        ("path", "whole segment", "/a*", "/a<id>", "/{id", "/**"),
        ("path", "must come last", "/*/a", "/<path:rest>/a", "/{rest:path}/a"),
        ("path", "no query string", "/a?b=1", "/a#b"),
        ("path", "a segment cannot be", "/a/../b", "/%2e", "/a%2Fb"),
        ("path", "named twice", "/<id>/{id}"),
        ("path", "at most", "/a" * 999, "/" + "a" * 2000),
        ("methods", "must be methods", "", "*", "GET/", 5, ["GET", None]),
        ("key", 'did you mean "header"?', "heder:X"),
        ("key", "say which", "header", "query: "),
        ("key", "takes no name", "ip:4"),
        ("key", "not a header's name", "header:A,header:B"),
        ("key", "must be text", 5, [["ip"]]),
        ("key", "must not be empty", [], None),
        ("key", "must have a <id>", "param:id"),
        ("cost", "the largest burst", math.inf, 10**5000),
        ("cost", "0 or more", -1, math.nan, "1", None),
        *((name, "must be a callable", "yes") for name in ("when", "charge_when")),
        *((name, "arguments (request)", lambda: 1) for name in ("when", "rate", "key", "cost")),
        ("charge_when", "arguments (status)", lambda request, response: True),
        # Each of these returns something true, whatever its body says.
        ("when", "plain function", coroutine, functools.partial(coroutine), AsyncCallable()),
        ("when", "plain function", generator, async_generator),
        ("concurrency", "whole number from 1", 0, *NOT_COUNTS),
        ("concurrency_per_key", "whole number from 1", 0, *NOT_COUNTS),
        ("wait", "not negative", -1, math.inf, math.nan, timedelta(seconds=-1)),
        ("wait", "from 0 to 86,400 seconds", "2 days"),
        ("wait", "must be seconds", True, [1]),
        ("wait", "write a time", "", "-1s", "1m30s"),
        ("queue", "whole number from 0", *NOT_COUNTS),
        ("queue", "needs a wait", 5),
        ("breaker", "True, False or a dict", "yes", 1),
        ("shadow", "True or False", "false", 1, None),
    ),
)
def test_bad_rule(setting, value, reason):
    given = {"rate": "1/s", setting: value}
    assert_rejected(lambda: Rule("login", **given), f'rule "login": {setting} ', reason)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"rate": "1/s; 9/h", "burst": 5}, "burst goes with one rate only"),
        ({"rate": "1/year", "burst": 51}, "more than 50 years"),
        ({"concurrency": 1, "burst": 5}, "burst 5: needs a rate"),
        ({"concurrency": 1, "cost": 5}, "cost 5: needs a rate"),
        ({"concurrency": 1, "charge_when": bool}, "needs a rate"),
        ({"breaker": True, "wait": 1}, "wait 1: needs a rate or concurrency"),
        ({"rate": "1/s", "path": ["/<id>", "/a"], "key": "param:id"}, "must have a <id>"),
        ({"breaker": {"fallback": print}}, "use on_refusal"),
        ({"breaker": {"probe": 1}}, 'unknown setting "probe"; did you mean "probes"?'),
        ({"rate": "1/s", "brust": 1}, 'unknown setting "brust"; did you mean "burst"?'),
    ],
)
def test_settings_that_do_not_go_together(given, reason):
    assert_rejected(lambda: Rule("login", **given), 'rule "login": ', reason)


@pytest.mark.parametrize(("setting", "value", "reason"), cases(*RATES, ("rate", "write", None)))
def test_bad_limiter(make_guard, setting, value, reason):
    make = functools.partial(make_guard().limiter, "sms", **{"rate": "1/s", setting: value})
    assert_rejected(make, f'limiter "sms": {setting} ', reason)


@pytest.mark.parametrize(("setting", "value", "reason"), cases(*BREAKER))
def test_bad_breaker(make_guard, setting, value, reason):
    given = {setting: value}
    assert_rejected(lambda: make_guard().breaker("b", **given), f'breaker "b": {setting} ', reason)
    assert_rejected(lambda: Rule("r", breaker=given), f'rule "r": breaker: {setting} ', reason)


def test_fallback_is_a_callable(make_guard):
    assert_rejected(lambda: make_guard().breaker("b", fallback=[]), 'breaker "b": fall', "callable")


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    cases(
        ("rules", "list of Rule objects", "1/s", [5]),
        ("rules", "at most 1,000", [Rule("r", rate="1/s")] * 1001),
        ("exempt", 'a path starts with "/"', "healthz", 5, [None], "10.0.0.0/33", "1" * 9999),
        ("exempt", "would exempt any segment", "/a/<int:id>"),
        ("exempt", "plain function", coroutine, [AsyncCallable()]),
        ("trusted_proxies", "give ranges such as", "*", "proxy", "10.0.0.1/8", [1], 1.5),
        ("trusted_proxies", "from 0 to 32", -1, 33, True),
        ("ipv6_prefix", "from 1 to 128", 0, 129, "64"),
        ("state_dir", "directory's path", "", "a\0b", 5),
        ("max_keys", "from 1 to 100,000,000", 0, *NOT_COUNTS),
        ("headers", "use one of ietf, legacy, none", "draft", None, True),
        ("on_refusal", "arguments (request, refusal)", lambda refusal: None),
        ("enabled", "True or False", "false", 0),
        ("clock", "FakeClock", lambda: 0),
    ),
)
def test_bad_guard(state_dir, setting, value, reason):
    assert_rejected(lambda: Guard("api", **{setting: value}), f'guard "api": {setting} ', reason)
    assert not state_dir.exists()


def test_unknown_guard_setting():
    assert_rejected(lambda: Guard("api", exampt=[]), 'guard "api": unknown', 'mean "exempt"?')


@pytest.mark.parametrize("name", ["", " \n", None, 5, "é" * 101, "\ud800"])
def test_bad_name(make_guard, name):
    assert_rejected(lambda: Guard(name), "guard ", ": name ")
    assert_rejected(lambda: Rule(name, rate="1/s"), "rule ", ": name ")
    assert_rejected(lambda: make_guard().limiter(name, "1/s"), "limiter ", ": name ")
    assert_rejected(lambda: make_guard().breaker(name), "breaker ", ": name ")


@pytest.mark.parametrize("name", ["login", "LOGIN", "login-60s"])
def test_rules_names_differ(name):
    rules = [Rule("login", rate="1/s; 9/minute"), Rule(name, rate="1/s")]
    assert_rejected(lambda: Guard("api", rules), f'rule "{name}": ', 'taken by rule "login"')


@pytest.mark.parametrize("collect", [list, iter, set, deque, lambda r: dict(enumerate(r)).values()])
def test_rules_come_in_any_collection(collect):
    rules = (Rule("r", rate="1/s"),)
    assert Guard("api", collect(rules), enabled=False).rules == rules


def test_endless_iterator_is_a_config_error():
    make = functools.partial(Rule, "r", rate="1/s", path=itertools.repeat("/a"))
    assert_rejected(make, 'rule "r": path ', "at most 1,000")


def test_rule_cannot_be_changed():
    rule = Rule("r", rate="1/s", path="/a")
    with pytest.raises(AttributeError, match="cannot assign to field 'rate'"):
        rule.rate = "2/s"
    assert repr(rule) == "Rule('r', path='/a', rate='1/s')"


@pytest.mark.parametrize("settings", [{"concurrency": 1}, {"breaker": True}, {"priority": "low"}])
def test_key_that_no_limit_uses_is_warned_of(make_guard, caplog, settings):
    make_guard(Rule("a", **settings), Rule("b", key="global", **settings))
    assert not caplog.messages
    make_guard(Rule("c", key="header:K", **settings))
    (warning,) = caplog.messages
    assert warning.startswith('rule "c": key needs a rate or concurrency_per_key')
