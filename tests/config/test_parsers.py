"""Spellings of one setting agree, and whatever is given, only ConfigError escapes."""

import contextlib
from datetime import timedelta
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pyguard import ConfigError, Guard, Rule
from pyguard.config.breaker import BreakerSettings
from pyguard.config.durations import parse_duration
from pyguard.config.keys import Key, parse_key
from pyguard.config.patterns import parse_pattern
from pyguard.testing import FakeClock

UNITS = {
    Fraction(1, 10**6): ["us", "microsecond", "microseconds"],
    Fraction(1, 1000): ["ms", "millisecond", "milliseconds"],
    1: ["s", "sec", "secs", "second", "seconds"],
    60: ["m", "min", "mins", "minute", "minutes"],
    3600: ["h", "hr", "hrs", "hour", "hours"],
    86400: ["d", "day", "days"],
    7 * 86400: ["w", "week", "weeks"],
    30 * 86400: ["month", "months"],
    365 * 86400: ["year", "years"],
}
units = st.sampled_from([(word, seconds) for seconds, words in UNITS.items() for word in words])


def respell(data, *words):
    """The words in any case, with any space around them."""
    space = st.sampled_from(["", " ", "  ", "\t", "\n"])
    case = st.sampled_from([str.lower, str.upper, str.title])
    return "".join(data.draw(space) + data.draw(case)(word) for word in (*words, ""))


@given(st.integers(0, 1000), units, st.data())
def test_spellings_of_a_duration_agree(amount, unit, data):
    word, seconds = unit
    for spelling in (
        respell(data, str(amount), word),
        timedelta(microseconds=int(amount * seconds * 10**6)),
        float(amount * seconds),
        respell(data, f"{float(amount * seconds):f}"),
    ):
        assert parse_duration(spelling) == amount * seconds * 10**9


@given(st.integers(1, 10**4), st.integers(1, 10), units, st.data())
def test_spellings_of_a_rate_agree(count, amount, unit, data):
    word, seconds = unit
    written = data.draw(st.sampled_from([f"{count}", f"{count:,}", f"{count:_}"]))
    per = data.draw(st.sampled_from(["/", "per "]))
    if count > amount * seconds * 10**7:
        written, count = "1", 1
    text = respell(data, written, per, str(amount) if amount > 1 else "", word)
    with Guard("test", clock=FakeClock(), max_keys=1) as guard:
        limiter = guard.limiter("l", text)
        assert limiter.peek().remaining == count
        assert limiter.check(cost=count).reset_after == pytest.approx(amount * seconds, rel=1e-4)


@pytest.mark.parametrize("text", ["2/s;1,000/d", "2/s, 1,000/d", " 1000 per Day ; 2/1000ms ;"])
def test_several_rates(make_guard, text):
    decision = make_guard().limiter("l", text).check()
    assert (decision.remaining, decision.reset_after) == (1, 86.4)


@given(st.sampled_from(["header", "query", "cookie", "param"]), st.data())
def test_kind_of_key_ignores_case_and_its_name_keeps_it(source, data):
    assert parse_key(respell(data, source, ":") + "Api-Key ") == Key(source, "Api-Key")


@pytest.mark.parametrize(
    "spellings",
    [
        ["/a/<id>", "/a/{id}", " /a//<int:id>/ ", "/%61/{id:int}", "/a/<string(length=2):id>"],
        ["/a/<path:rest>", "/a/{rest:path}"],
        ["/*", "*"],
    ],
)
def test_spellings_of_a_path_agree(spellings):
    assert all(parse_pattern(text) == parse_pattern(spellings[0]) for text in spellings)


@pytest.mark.parametrize("methods", ["get, Post", " GET POST", ["get", "POST"], {"get,post,head"}])
def test_spellings_of_methods_agree(methods):
    assert Rule("r", rate="1/s", methods=methods)._parsed.methods == {"GET", "HEAD", "POST"}


PIECES = [
    *"/;,.:*<>{}%?_- \n\0é²٣\ud800019",
    *("per", "s", "ms", "year", "9" * 14, "path", "id", "%ff", "..", "::", "10.0.0.0", "unix"),
]
STARTS = ["", "/", "1/", "5/s;", "header:", "query:", "cookie:", "param:", "::", "fe80::1%"]
texts = st.builds(
    lambda start, pieces: start + "".join(pieces),
    st.sampled_from(STARTS),
    st.lists(st.sampled_from(PIECES), max_size=5),
)
scalars = st.one_of(
    *(texts, texts, st.text(), st.binary(), st.none(), st.booleans(), st.integers(), st.floats()),
    *(st.timedeltas(), st.decimals(), st.sampled_from([len, int, print, KeyError, object()])),
)
anything = texts | scalars | st.lists(scalars, max_size=3) | st.dictionaries(texts, scalars)


@pytest.mark.parametrize("setting", ["name", *Rule.__init__.__kwdefaults__])
@given(value=anything)
@example(value="/\ud800")
@example(value="query:\ud800")
@example(value="cookie:\ud800")
def test_any_rule_setting_works_or_is_a_config_error(setting, value):
    with contextlib.suppress(ConfigError):
        rule = Rule(**{"name": "r", "rate": "1/s", "wait": 1, setting: value})
        assert Guard("test", [rule], enabled=False).rules == (rule,)


@pytest.mark.parametrize(
    "setting", ["name", "rules", "exempt", "trusted_proxies", "ipv6_prefix", "headers", "clock"]
)
@given(value=anything)
@example(value="/\ud800")
def test_any_guard_setting_works_or_is_a_config_error(setting, value):
    with contextlib.suppress(ConfigError):
        assert not Guard(**{"name": "test", "enabled": False, setting: value}).enabled


@given(st.sampled_from(BreakerSettings._fields), anything)
def test_any_breaker_setting_works_or_is_a_config_error(setting, value):
    with contextlib.suppress(ConfigError), Guard("test", clock=FakeClock(), max_keys=1) as guard:
        assert guard.breaker("b", **{setting: value})(lambda: "answer")() == "answer"


@given(st.integers(1, 10**15), st.integers(0, 10**15), st.none() | st.integers(1, 10**15))
def test_any_rate_holds_its_burst_or_is_a_config_error(count, microseconds, burst):
    with contextlib.suppress(ConfigError), Guard("test", clock=FakeClock(), max_keys=1) as guard:
        limiter = guard.limiter("l", f"{count}/{microseconds}us", burst)
        assert [limiter.allow(cost=burst or count), limiter.allow()] == [True, False]
