"""The setting ``exact``, wherever settings go. tests/redis has what it does."""

import importlib
import pickle
from functools import partial

import pytest

from pyguard import ConfigError, Guard, Rule
from pyguard.cli import main

LOOSE = Rule("api", rate="100/day", exact=False)


def table(name, *lines):
    return "\n".join(["[[rules]]", f'name = "{name}"', *lines, ""])


def test_it_is_true_or_false_and_needs_a_rate(make_guard):
    assert Rule("api", rate="1/s").exact is True
    with pytest.raises(ConfigError, match="exact False: needs a rate"):
        Rule("api", concurrency=1, exact=False)
    for value in (None, 0, "false"):
        with pytest.raises(ConfigError, match='rule "api": exact'):
            Rule("api", rate="1/s", exact=value)
        with pytest.raises(ConfigError, match='limiter "sms": exact'):
            make_guard().limiter("sms", "1/s", exact=value)


def test_without_redis_it_changes_nothing(serve):
    client = serve(LOOSE)
    assert client.statuses(101) == [200] * 100 + [429]
    limiter = client.guard.limiter("sms", "100/day", exact=False)
    assert sum(limiter.allow() for _ in range(200)) == 100


@pytest.mark.parametrize("framework", ["flask", "django", "fastapi"])
def test_view_limit_takes_it(make_guard, framework):
    guard = make_guard()
    module = importlib.import_module(f"pyguard.middleware.{framework}")
    limit = {
        "flask": lambda: module.FlaskGuard(guard).limit,
        "django": lambda: module.limit,
        "fastapi": lambda: partial(module.limit, guard),
    }[framework]()
    limit("100/day", exact=False)
    with pytest.raises(ConfigError, match='exact "no"'):
        limit("100/day", exact="no")


def test_it_is_read_from_a_file_and_pickled(tmp_path):
    path = tmp_path / "pyguard.toml"
    path.write_text('name = "test"\n' + table("api", 'rate = "100/day"', "exact = false"))
    with Guard.from_file(path, max_keys=10) as guard:
        assert pickle.loads(pickle.dumps(guard.rules)) == (LOOSE,)
        limiter = pickle.loads(pickle.dumps(guard.limiter("sms", "1/day", exact=False)))
        assert limiter._given["exact"] is False


@pytest.mark.parametrize(
    ("in_code", "line", "expected"),
    [
        (True, "exact = false", False),
        (False, "exact = false", False),
        (False, "exact = true", True),
        (False, "burst = 5", False),
        (True, "burst = 5", True),
    ],
)
def test_published_false_turns_it_off_and_true_turns_it_on(make_guard, in_code, line, expected):
    guard = make_guard(Rule("api", rate="100/day", exact=in_code))
    guard.publish(table("api", line))
    assert guard.rules[0].exact is expected
    guard.publish(None)
    assert guard.rules[0].exact is in_code


def test_it_goes_with_the_rate_that_a_published_text_clears(make_guard):
    guard = make_guard(Rule("api", rate="100/day", exact=False, concurrency=2))
    guard.publish(table("api", "rate = false"))
    assert guard.rules == (Rule("api", concurrency=2),)
    with pytest.raises(ConfigError, match="needs a rate"):
        guard.publish(table("api", "rate = false", "exact = false"))


def test_command_shows_it(make_guard, capsys):
    guard = make_guard(LOOSE, clock=None)
    guard._parts.registry.add_view_rule(Rule("view:scan", rate="50/day", exact=False))
    guard.limiter("sms", "50/day", exact=False)
    guard.publish(table("new", 'rate = "50/day"', "exact = false") + table("sms", "burst = 20"))
    assert main(["rules", "show"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "exact=false" in line]
    assert [line.split()[0] for line in lines] == ["api", "new", "view:scan", "sms"]


def test_explain_says_that_redis_may_be_behind(make_guard, redis_server, capsys):
    make_guard(LOOSE, redis=redis_server.url, clock=None)
    assert main(["explain", "GET", "/"]) == 0
    assert "Rule api: it is not exact" in capsys.readouterr().out


def test_last_release_reads_the_published_rules_and_the_manifest(make_guard, released):
    released.run("guard = Guard('test', [Rule('api', rate='100/day')], max_keys=1000)")
    guard = make_guard(LOOSE, clock=None)
    guard._parts.registry.add_view_rule(Rule("view:scan", rate="50/day", exact=False))
    guard.limiter("sms", "50/day", exact=False)
    guard.publish(table("api", "burst = 7") + table("new", 'rate = "3/day"', "exact = false"))
    rules = "[(rule.name, rule.rate, rule.burst) for rule in guard.rules]"
    assert released.eval(rules) == [("api", "100/day", 7), ("new", "3/day", None)]
    released.run("from pyguard.cli import main")
    for words in (["rules", "show"], ["explain", "GET", "/"], ["reset", "sms", "ann"]):
        assert released.eval(f"main({words})") == 0


def test_rule_that_the_last_release_has_replaced_does_not_keep_it(make_guard, released):
    guard = make_guard(LOOSE, clock=None)
    released.run("guard = Guard('test', [Rule('api', concurrency=1)], max_keys=1000)")
    assert guard._parts.manifest.read()["arguments"]["rules"] == [{"name": "api", "concurrency": 1}]
