"""Workers of the last release and of this one read what the other publishes."""

import json
import tomllib
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import ConfigError, Guard, Rule
from pyguard._native.gate.blocks import Blocklist
from pyguard._state.live_config import RULES, read_live_config
from tests.control.test_changes import LOGIN, allowed, opens_after, site, table
from tests.control.test_publish import rule, served
from tests.support.released import ReleasedWorker
from tests.support.servers import ROOT
from tests.support.waiting import wait_until

OLD = """
import logging
errors = []
def note(record):
    if record.levelname == "ERROR":
        errors.append(record.getMessage())
logging.getLogger("pyguard").addFilter(note)
login = Rule("login", path="/login", key="header:X-User", rate="5/day", when=bool)
guard = Guard("test", [login], breakers={"engine": {"min_calls": 3, "window": "1m"}}, **OPTIONS)
def rules():
    return [(it.name, it.path, it._parsed.key[0].source, it.rate, bool(it.when))
            for it in guard.rules]
"""
TEXT = (
    rule("login", "2/day") + rule("sms", "1/day") + rule("search", "3/day") + rule("new", "99/day")
)
TEXT += "[breakers.engine]\nrecovery = 9"


@pytest.fixture(params=["one host", "one host, old leader", "one host, new leader", "two hosts"])
def pair(request, tmp_path):
    """An old worker and a new one, of the same code. All but the first pair have ZooKeeper."""
    own = {"state_dir": str(tmp_path / "new"), "max_keys": 100}
    if request.param != "one host":
        hosts = request.getfixturevalue("shared_zookeeper").hosts
        own["zookeeper"] = f"{hosts}/{tmp_path.name}"
    other = own | {"state_dir": str(tmp_path / "old")} if request.param == "two hosts" else own
    code = [Rule("login", **LOGIN, when=bool)]
    breakers = {"engine": {"min_calls": 3, "window": "1m"}}
    with ReleasedWorker() as old, Guard("test", code, breakers=breakers, **own) as new:
        old.run(f"OPTIONS = {other!r}{OLD}")
        looks = [lambda: old.eval("guard.stats()"), new.stats]
        for look in reversed(looks) if "new leader" in request.param else looks:
            wait_until(lambda look=look: look().get("zookeeper", {"connected": 1})["connected"])
        has_old_leader = "old leader" in request.param
        yield SimpleNamespace(old=old, new=new, options=own, has_old_leader=has_old_leader)
        assert old.eval("errors") == []


def test_old_worker_applies_a_change_or_keeps_its_code(pair):
    sms, count = pair.new.limiter("sms", "5/day"), site(pair.new, name="search")
    assert pair.new.publish(TEXT)
    wait_until(lambda: len(pair.old.eval("rules()")) > 1)
    assert pair.old.eval("rules()") == [
        ("login", ["/login"], "header", "2/day", True),
        ("new", None, "ip", "99/day", False),
    ]
    settings = pair.old.eval("guard.breaker('engine')._published")
    assert settings == {"min_calls": 3, "window": 60 * 10**9, "recovery": 9 * 10**9}
    # A later change that arrives shows that the old worker has passed this one on intact.
    assert pair.old.eval("guard.breaker('later').force('open')")
    wait_until(lambda: pair.new.breaker("later").state == "open")
    assert (allowed(sms), count("/search"), count("/free")) == (1, 3, 20)
    with Guard("test", [Rule("login", **LOGIN | {"path": "/in"})], **pair.options) as deployed:
        assert deployed.rules[0].path == "/in"


def test_old_worker_applies_what_is_cleared(pair):
    assert pair.new.publish(table("login", "when = false", "key = false"))
    wait_until(lambda: pair.old.eval("rules()") == [("login", ["/login"], "ip", "5/day", False)])


def test_old_worker_is_given_no_setting_that_it_does_not_know(pair):
    breaker = "breaker = { consecutive_failures = 2, probes = 1 }"
    assert pair.new.publish(table("login", "rate = [2, 60]", breaker))
    wait_until(lambda: pair.old.eval("guard.rules[0].breaker") == {"probes": 1})
    assert pair.old.eval("guard.rules[0].rate") == "2/60.000000s"
    assert opens_after(pair.new.breaker("login")) == 2


def test_what_an_old_worker_publishes_keeps_its_meaning(pair):
    sms = pair.new.limiter("sms", "5/day")
    text = rule("login", "2/day") + rule("sms", "9/day") + "[breakers.engine]\nrecovery = 9"
    assert pair.old.eval(f"guard.publish({text!r})")
    whole = Rule("login", rate="2/day", when=bool), Rule("sms", rate="9/day")
    wait_until(lambda: pair.new.rules == whole)
    assert (served(pair.new), allowed(sms), opens_after(pair.new.breaker("engine"))) == (2, 5, 20)


def test_old_worker_is_given_no_rule_that_the_publisher_cannot_complete(make_guard):
    with ReleasedWorker() as old:
        old.run("OPTIONS = {'max_keys': 1000}" + OLD)
        make_guard(clock=None).publish(rule("login", "2/day"))
        assert old.eval("rules(), errors") == ([("login", "/login", "header", "5/day", True)], [])


SETTINGS = {
    "path": ['"/b"', '["/b/<id>", "/c"]'],
    "methods": ['"PUT"'],
    "when": [],
    "rate": ['"1/day"', '"1/second; 9/day"', "0"],
    "burst": ["2"],
    "key": ['"global"', '["ip", "query:q"]'],
    "cost": ["0", "1", "0.5"],
    "concurrency": ["1", '"auto"'],
    "concurrency_per_key": ["1"],
    "wait": ["0", '"2s"'],
    "queue": ["0", "3"],
    "shadow": ["true"],
    "breaker": ["true", "{ min_calls = 7 }", "{ slow = false }"],
}
CODE = """[
    Rule("a", path="/a", rate="9/day", burst=3, key=["ip", str], cost=id, when=bool,
         wait=1, queue=2),
    Rule("b", methods="GET", concurrency=3, breaker={"slow": "2s", "ignore": KeyError}),
]"""
OUTLINE = """[
    [repr((rule._parsed.patterns, sorted(rule._parsed.methods), rule._parsed.key)),
     rule._parsed.wait,
     repr((rule.rate, rule.burst, rule.cost, rule.when, rule.concurrency, rule.queue, rule.shadow)),
     rule._parsed.breaker is not None] for rule in guard.rules
]"""
lines = st.sampled_from([f"{k} = {v}" for k, its in SETTINGS.items() for v in (*its, "false")])
tables = st.lists(lines, max_size=4, unique_by=lambda line: line.split()[0])


def test_both_releases_make_the_same_rules_of_any_text():
    make = f"Guard('test', {CODE}, max_keys=100)"
    with ReleasedWorker() as old, eval(make) as guard:
        old.run(f"guard = {make}")

        @given(st.dictionaries(st.sampled_from("abc"), tables, min_size=1))
        def check(texts):
            text = "".join(table(name, *its) for name, its in texts.items())
            with suppress(ConfigError):
                guard.publish(text)
                assert old.eval(OUTLINE) == eval(OUTLINE, {"guard": guard})
                as_read = {its["name"]: its for its in guard._parts.registry._changes.rules}
                assert as_read == {its["name"]: its for its in tomllib.loads(text)["rules"]}

        check()


def test_stored_form_is_the_one_in_the_manual(make_guard):
    guard = make_guard(Rule("login", path="/login", rate="5/minute"))
    guard.publish(rule("login", "2/minute"))
    stored = read_live_config(guard._parts.publisher.control)[1][RULES].content
    manual = (ROOT / "docs/internals/formats.md").read_text()
    assert json.loads(manual.partition("```json")[2].partition("```")[0]) == stored


@pytest.mark.parametrize(
    "notes", ["v2.x", "v1.%5B%5D", 'v1.{"rules":{"a":1}}', 'v1.{"existing":1}', 5]
)
def test_damaged_notes_leave_the_rules_in_the_code(make_guard, caplog, notes):
    guard = make_guard(Rule("login", **LOGIN))
    tables = [{"name": "login", "rate": "1/day"}, {"name": "view:#changes", "methods": notes}]
    guard._parts.publisher.publish(RULES, {"rules": tables})
    assert guard.rules == (Rule("login", **LOGIN),)
    assert "published rules are ignored" in caplog.text


def test_blocks_and_an_old_workers_changes_leave_each_other_alone(pair):
    blocks = Blocklist(pair.new._parts.attachment.host)
    pair.new.block([f"11.0.{n // 256}.{n % 256}" for n in range(2000)])
    if not pair.has_old_leader:  # which sends no blocks, so they wait for the next leader
        wait_until(lambda: not blocks.read()[1].has_unsent())
    pair.old.eval("guard.breaker('later').force('open')")
    pair.new.unblock("11.0.0.0")
    wait_until(lambda: pair.new.breaker("later").state == "open")
    assert pair.old.eval("guard.breaker('later').state == 'open'")
    pair.old.eval("guard.close()")
    wait_until(lambda: not blocks.read()[1].has_unsent())
    assert pair.new.stats()["blocks"]["ranges"] == 1999
    assert pair.new.breaker("later").state == "open"
