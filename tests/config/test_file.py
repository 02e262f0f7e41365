"""Settings as data: a TOML file, rules as dicts, and ``breakers``."""

import pytest

from pyguard import ConfigError, Guard, Rule
from tests.support.clients import WSGIClient

FILE = """\
name = "api"
max_keys = 100
exempt = ["/healthz"]

[[rules]]
name = "login"
path = "/login"
rate = "2/minute"

[breakers.Engine-1]
min_calls = 1
"""


@pytest.fixture
def load(tmp_path, clock):
    def load(content, **overrides):
        path = tmp_path / "pyguard.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Guard.from_file(path, clock=clock, **overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        FILE.replace("min_calls", "Min-Calls").replace("[[rules", "[[Rules"),
    ],
    ids=["plain", "notepad", "other spellings"],
)
def test_file_makes_a_guard(load, content):
    with load(content) as guard:
        assert (guard.name, guard.rules) == (
            "api",
            (Rule("login", path="/login", rate="2/minute"),),
        )
        with guard.breaker("Engine-1").permit() as permit:
            permit.fail()
        assert guard.breaker("Engine-1").state == "open"


def test_keywords_replace_settings_and_add_callables(load):
    with load(FILE, name="other", on_refusal=lambda *_: (418, {}, b"")) as guard:
        assert (guard.name, WSGIClient(guard).statuses(3, "/login")) == ("other", [200, 200, 418])


def test_state_dir_is_beside_the_file(load, tmp_path):
    with load('state_dir = "run"\n' + FILE):
        assert len(list(tmp_path.glob("run/*.pyguard"))) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE.replace("exempt", "exmept"), 'pyguard.toml.*did you mean "exempt"'),
        (FILE.replace("rate =", "rates ="), 'rule "login".*did you mean "rate"'),
        (FILE.replace("min_calls", "mincalls"), 'breaker "Engine-1".*did you mean "min_calls"'),
        (FILE.replace('"2/minute"', "2/minute"), "not TOML.*line 8"),
        (FILE.replace("rate = ", "rate =\xa0"), "line 8.*there is a NO-BREAK SPACE"),
        (FILE.replace('"api"', "\u201capi\u201d"), "line 1.*LEFT DOUBLE QUOTATION MARK"),
        (FILE.replace("[[rules]]", "[rules]"), "double brackets"),
        (FILE.replace(".Engine-1", ""), r"\[breakers.NAME\]"),
        (FILE + 'redis = "redis://:hunter2@cache"', '"redis" is a setting of the guard; move it'),
        (FILE.replace("path =", "headers ="), '"headers" is a setting of the guard; move it'),
        (FILE + "min-calls = 2", "set twice"),
        ("", "start it with name"),
        (FILE.encode("utf-16"), "not UTF-8"),
        (FILE + "#" + "é" * 500_000, "at most 1,000,000 bytes"),
        (FILE + "probes = 0x" + "f" * 5000, "over 64 bits"),
        (FILE + f"[{'a' * 5000}]\n" * 2, r"^.{,400}twice \(at line 13"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("[" + "breaker." * 1500 + "a]", "line 1 has over 64 parts"),
    ],
    ids=lambda value: ascii(value)[-25:],
)
def test_bad_file_is_explained(load, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(content)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"), [("none.toml", "No such file"), ("", "directory"), ("a\0", "null")]
)
def test_unreadable_file_is_explained(tmp_path, name, message):
    with pytest.raises(ConfigError, match=message):
        Guard.from_file(tmp_path / name)


def test_rules_may_be_dicts(make_guard):
    guard = make_guard({"name": "a", "rate": "1/day"}, Rule("b", concurrency=1))
    assert guard.rules == (Rule("a", rate="1/day"), Rule("b", concurrency=1))


def test_code_may_add_to_breakers_but_not_contradict_them(make_guard):
    guard = make_guard(breakers={"b": {"min_calls": 1}})
    with guard.breaker("b", recovery=1).permit() as permit:
        permit.fail()
    assert guard.breaker("b").state == "open"
    with pytest.raises(ConfigError, match="min_calls differs"):
        guard.breaker("b", min_calls=2)


@pytest.mark.parametrize("breakers", [["b"], {"b": 1}, {"": {}}, {"b": {"probes": 0}}])
def test_bad_breakers_are_refused(make_guard, breakers):
    with pytest.raises(ConfigError, match="breaker"):
        make_guard(breakers=breakers)
