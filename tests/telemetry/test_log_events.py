"""Log records carry their facts as fields, and the manual lists each event."""

import ast
import json
import logging
import re
from pathlib import Path

import pytest

from pyguard import Rule
from tests.native.breaker.test_voting import fleet_of
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
EVENT = r"[a-z_]+\.[a-z_]+"
LOGS = re.compile(r"log|logger\(\)\.(debug|info|warning|error|exception|critical|log)")


@pytest.fixture
def logged(caplog):
    """Takes an event, and gives the fields of each of its records, as a JSON formatter would."""
    caplog.set_level(logging.INFO, "pyguard")

    def fields(record):
        ours = {name: it for name, it in vars(record).items() if name.startswith("pyguard_")}
        return json.loads(json.dumps({name[len("pyguard_") :]: it for name, it in ours.items()}))

    def logged(event):
        found = [fields(each) for each in caplog.records if each.name == "pyguard"]
        return [each for each in found if each.pop("event") == event]

    return logged


def play(breaker, results):
    for result in results:
        with breaker.permit() as permit:
            if result == "x":
                permit.fail()


def nodes_of_the_source():
    for path in [*ROOT.glob("pyguard/**/*.py"), *ROOT.glob("middleware/**/*.py")]:
        if "logger()" in (text := path.read_text()):
            yield from ((path.name, node) for node in ast.walk(ast.parse(text)))


def test_every_log_call_has_fields():
    calls = [
        (name, node.lineno, "extra" in [each.arg for each in node.keywords])
        for name, node in nodes_of_the_source()
        if isinstance(node, ast.Call) and node.args and LOGS.fullmatch(ast.unparse(node.func))
    ]
    assert len(calls) > 30
    assert [(name, line) for name, line, has_fields in calls if not has_fields] == []


def test_manual_lists_exactly_the_events_of_the_source():
    events = {"breaker.open", "breaker.half_open", "breaker.closed"}
    for _, node in nodes_of_the_source():
        if isinstance(node, ast.Call | ast.Assign):
            text = ast.unparse(node)
            if text.startswith(("fields(", "self._log(", "event = ")):
                events.update(re.findall(f"'({EVENT})'", text))
    page = (ROOT / "docs/reference/telemetry.md").read_text().partition("## Logs")[2]
    first_cells = "".join(re.findall(r"^\| ([^|]*)", page, re.MULTILINE))
    assert set(re.findall(f"`({EVENT})`", first_cells)) == events


@pytest.mark.parametrize(
    ("settings", "gap", "results", "failures", "calls"),
    [
        ({}, 0, "." * 9 + "x" * 11, 11, 20),
        ({"consecutive_failures": 3}, 0, "x.xx.xxx", 3, 3),
        ({"min_calls": 4}, 30, "....x.xx", 3, 4),  # too few for the window: the latest are judged
        ({"min_calls": 4, "failure_rate": 0.9}, 0.5, "." * 8 + "xxxx", 4, 4),
        ({"min_calls": 200}, 0.2, "xx." * 66 + "xx", 134, 200),
    ],
)
def test_breaker_gives_the_calls_that_opened_it(
    make_guard, clock, logged, caplog, settings, gap, results, failures, calls
):
    breaker = make_guard().breaker("engine", **settings)
    for result in results:
        clock.advance(gap)
        play(breaker, result)
    named = {"guard": "test", "breaker": "engine", "previous": "closed", "reason": "failures"}
    assert logged("breaker.open") == [named | {"failures": failures, "calls": calls}]
    assert (
        f'breaker "engine" is open: {failures} of the last {calls} calls failed' in caplog.messages
    )


def test_breaker_says_that_a_probe_failed_or_that_it_was_forced(make_guard, clock, logged):
    breaker = make_guard().breaker("engine", consecutive_failures=1)
    for results in "x", "x", "..":
        play(breaker, results)
        clock.advance(5)
    breaker.force("open")
    breaker.force("closed")

    def reasons(event):
        return [(each["previous"], each.get("reason")) for each in logged(event)]

    opened = [("closed", "failures"), ("half_open", "probe"), ("closed", "forced")]
    assert reasons("breaker.open") == opened
    assert reasons("breaker.half_open") == [("open", None)] * 2
    assert reasons("breaker.closed") == [("half_open", None), ("open", "forced")]


def test_breaker_says_that_it_follows_other_hosts(logged, caplog):
    with fleet_of(3) as fleet:
        assert fleet.trip(0, 1) == ["open"] * 3
    assert logged("breaker.open")[-1].items() >= {"reason": "following", "votes": 2}.items()
    assert caplog.messages[-1] == 'breaker "engine" is open: 2 of the other hosts voted to open it'


def test_callables_error_is_named_without_its_message(serve, logged):
    serve(Rule("plan", rate="1/day", key=lambda request: {}["s3cret"])).get("/")
    assert logged("callable.raised") == [{"callable": 'rule "plan": key', "error": "KeyError"}]


def test_published_rules_name_their_guard(make_guard, logged):
    guard = make_guard(Rule("all", rate="1/day"), name="shop")
    guard.publish('[[rules]]\nname = "all"\nrate = "2/day"')
    guard.publish(None)
    assert logged("rules.published") == logged("rules.withdrawn") == [{"guard": "shop"}]


def test_outage_of_redis_gives_its_cause_but_no_password(make_guard, logged, redis_server):
    guard = make_guard(redis=redis_server.url.replace("//", "//nobody:s3cret@"), clock=None)
    guard.limiter("sms", "1/day").allow()
    fields, *_ = wait_until(lambda: logged("redis.unavailable"))
    assert (fields["guard"], fields["partial"]) == ("test", False)
    assert "password" in fields["error"]
    assert "s3cret" not in fields["error"]
