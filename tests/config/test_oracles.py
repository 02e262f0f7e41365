"""Compares the parsers with slow, obvious reference parsers, on valid and mangled text."""

import json
import tomllib
from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pyguard import ConfigError, Guard, Rule
from pyguard._control.entries import KINDS, encode
from pyguard._native.gate.peek import peek_at_request
from pyguard._state.live_config import expiry
from pyguard._state.manifest import describe_rule
from pyguard.config.breaker import BreakerSettings
from pyguard.config.durations import parse_duration
from pyguard.testing import FakeClock
from tests.config.test_parsers import UNITS
from tests.support.clients import WSGIClient

SECONDS = {word: seconds for seconds, words in UNITS.items() for word in words}


def mangled(texts, *pieces):
    """With up to two pieces put in, each perhaps in place of a character."""

    def mangle(text, edits):
        for at, length, piece in edits:
            at %= len(text) + 1
            text = text[:at] + piece + text[at + length :]
        return text

    edits = st.tuples(st.integers(0, 999), st.integers(0, 1), st.sampled_from(["", *pieces]))
    return st.builds(mangle, texts, st.lists(edits, max_size=2))


def fresh(*rules):
    return Guard("test", rules, clock=FakeClock(), max_keys=10)


def is_digits(text):
    return text.isascii() and text.isdigit()


def seconds_in(text):
    text = text.strip().lower()
    word = text.lstrip("0123456789.")
    amount = text.removesuffix(word) or "1"
    if not is_digits(amount.replace(".", "", 1)) or word.strip() not in SECONDS:
        return None
    return Fraction(f"0{amount}".rstrip(".")) * SECONDS[word.strip()]


spans = st.builds(
    "{}{}".format,
    st.sampled_from(["", "1", "30 ", "1.5", ".25 ", "2.", "007", "0"]),
    st.sampled_from(list(SECONDS)),
)
NOISE = [*"01.,_-+ \n/;seS²٣\0", "per", "e3"]


@given(mangled(spans | st.sampled_from(["5", "0.25", "1.5"]), *NOISE))
def test_duration_is_read_exactly_or_refused(text):
    is_bare = is_digits(text.strip()[-1:])
    expected = seconds_in(text.strip() + "s" if is_bare else text)
    try:
        assert parse_duration(text) == pytest.approx(float(expected) * 10**9, rel=1e-15, abs=1)
    except ValueError:
        assert expected is None


def rate_in(text):
    count, mark, span = text.strip().partition("/" if "/" in text else "per")
    first, *groups = count.rstrip().replace("_", ",").split(",")
    if groups and (len(first) > 3 or first[:1] == "0" or {len(group) for group in groups} != {3}):
        return None
    if not all(map(is_digits, [first, *groups])) or (mark == "per" and span[:1].isalnum()):
        return None
    period = seconds_in(span)
    is_usable = period is not None and Fraction(1, 10**6) <= period <= 3650 * 86400
    return (int(first + "".join(groups)), period) if is_usable else None


def rates_in(text):
    parts = [""]
    for letter in text.lower():
        if letter == ";" or (letter == "," and "a" <= parts[-1].rstrip()[-1:] <= "z"):
            parts.append("")
        else:
            parts[-1] += letter
    rates = [rate_in(part) for part in parts if part.strip()] if text != "0" else [(0, 1)]
    return rates if all(rates) and len({period for _, period in rates}) == len(rates) > 0 else None


one_rate = st.builds(
    "{}{}{}".format,
    st.sampled_from(["0", "1", "25", "1,000", "12_500"]),
    st.sampled_from(["/", " / ", " per ", " PER "]),
    spans,
)
rates = st.builds(
    str.join, st.sampled_from([";", "; ", ", "]), st.lists(one_rate, min_size=1, max_size=3)
)


@given(mangled(rates, *NOISE))
def test_rate_is_read_exactly_or_refused(text):
    expected = rates_in(text)
    try:
        found = describe_buckets(Rule("r", rate=text))
    except ConfigError as error:
        found = "too fast" if "too fast" in str(error) else None
    if found == "too fast":
        assert max(count / period for count, period in expected) > 10**8
    else:
        assert found == (expected and [(n, pytest.approx(float(s), abs=1e-9)) for n, s in expected])


def describe_buckets(rule):
    with fresh(rule) as guard:
        request = guard._parts.gate.proxies.request({}, False)
        [(_, _, [peek])] = peek_at_request(guard._parts.gate, request)
        return [(bucket["limit"], bucket["period"]) for bucket in peek.buckets()]


SEGMENTS = ["a", "é", "<id>", "{k}", "<int:n>", "<path:r>", "{r:path}", "*", "%2A", "%20", "a.b"]
pattern_texts = st.lists(st.sampled_from(SEGMENTS), max_size=4).map(lambda s: "/" + "/".join(s))


@given(mangled(pattern_texts, *"/<>{}*%:(). \n", "%25", "%ff", "%0B", "\xa0"))
@example("/a%C2%A0")
def test_pattern_reaches_the_command_as_the_workers_have_it(text):
    try:
        rule = Rule("r", path=text, rate="1/s")
    except ConfigError:
        return
    assert Rule(**describe_rule(rule))._parsed.patterns == rule._parsed.patterns


FILE = """\
name = "test"
[[rules]]
name = "login"
path = ["/<id>/*", "/<id>"]
methods = "GET"
rate = "2/minute"
key = ["param:id", "cookie:c"]
cost = 1.5
breaker = { min_calls = 5, window = "1s" }
[[rules]]
name = "slots"
concurrency = 2
priority = "low"
[breakers.engine]
failure_rate = 0.5
"""
VALUES = [
    *(True, False, 0, 1, -1, 0.5, 2**63, 10**14, 1e308, float("inf"), float("nan")),
    *("", "auto", "1/s", "1ms", "/a", "GET", "ip", "header:K", "low", "deny", "view:a", "\0", "é"),
]
NAMES = ["name", "self", *Rule.__init__.__kwdefaults__, *BreakerSettings._fields]
anything = st.recursive(
    st.sampled_from(VALUES),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=2)
    ),
    max_leaves=3,
)


def tables(base, names, values):
    return st.dictionaries(st.sampled_from(names), values, max_size=2).map(base.__or__)


def documents(values):
    rule = tables({"name": "r", "rate": "9/s"}, NAMES[: -len(BreakerSettings._fields)], values)
    breakers = st.dictionaries(st.sampled_from(["b", "r", ""]), tables({}, NAMES[2:], values))
    sound = st.fixed_dictionaries(
        {"rules": st.lists(rule, max_size=2)}, optional={"breakers": breakers}
    )
    return sound | tables({}, ["rules", "breakers", "name"], values)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{name}" = {as_toml(each)}' for name, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value) if isinstance(value, str | bool) else str(value)


TOML_NOISE = [*"\"'[]{}=.,#\\\n\t\0é\ud800", "1979-05-27", "07:32:00", "0x", "nan", "rules."]
texts = mangled(st.just(FILE), *TOML_NOISE) | documents(anything).map(
    lambda document: "\n".join(f"{name} = {as_toml(each)}" for name, each in document.items())
)


CODE = Rule("code", rate="9/s")


def rules_or_none(make_guard):
    with suppress(ConfigError):
        return make_guard().rules
    return None


@given(texts)
@example('[[rules]]\nname = "r"\nrate = 07:32:00')
@example('[[rules]]\nname = "r"\nrate = "1/s"\ncost = 0x' + "f" * 5000)
@example('[[rules]]\nname = "r"\npath = ' + "{a.a.a.a.a.a.a.a.a.a = " * 100 + "1" + "}" * 100)
def test_text_is_refused_or_means_the_same_published_and_as_a_file(tmp_path, text):
    file = tmp_path / "pyguard.toml"
    file.write_bytes(text.encode(errors="surrogatepass"))
    with fresh(CODE) as guard:
        published = rules_or_none(lambda: guard.publish(text) and guard)
        assert guard.rules == (published or (CODE,))
        assert WSGIClient(guard).get("/a").status in (200, 429)
    loaded = rules_or_none(lambda: Guard.from_file(file, name="test", enabled=False))
    if loaded is not None:
        tables = tomllib.loads(text).get("rules", ())
        assert loaded == tuple(Rule(**each) for each in tables)
        assert published == (CODE, *loaded) or 'name = "test"' not in text


contents = documents(anything | st.sampled_from([None, "\ud800", 10**400]))
contents |= tables({"state": "open"}, ["state", "until", "format"], anything)
as_nodes = mangled(
    contents.map(lambda content: json.dumps({"format": 1} | content)), *'"[]{},:\\-0e\0\ud800'
).map(lambda text: text.encode(errors="surrogatepass"))


@given(as_nodes | st.binary())
@example(b'{"format": 1, "rules": [{"name": %b}]}' % (b"[" * 900 + b"]" * 900))
def test_rules_node_is_refused_or_can_be_applied_and_written_back(data):
    with fresh() as guard:
        try:
            content = KINDS["rules"].parse(data)
            expected = guard._parts.registry.check(content).rules
        except ValueError:
            return
        guard._parts.publisher.publish("rules", content)
        assert guard.rules == expected
        assert WSGIClient(guard).get("/a").status in (200, 429)
        json.dumps(guard.stats())
    assert KINDS["rules"].parse(encode(content)) == content


@given(as_nodes | st.binary())
def test_override_node_is_refused_or_is_a_state_and_a_time(data):
    try:
        content = KINDS["overrides/"].parse(data)
    except ValueError:
        return
    assert content == {name: json.loads(data).get(name) for name in ("state", "until")}
    assert content["state"] in ("open", "closed")
    assert 0 <= expiry(content["until"], 10**18) < 2**64
