"""``rules push`` and ``show`` know the code from the manifest alone, and agree with the workers."""

import pytest

from pyguard import Rule
from tests.control.test_changes import LOGIN, allowed, site, table
from tests.control.test_publish import rule, served


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "rules.toml").write_text(text)
        return tmp_path / "rules.toml"

    return write


def test_pushed_rule_keeps_what_is_omitted(cli, make_guard, file):
    code = LOGIN | {"key": ["ip", str], "cost": lambda _: 1}
    guard = make_guard(Rule("login", **code))
    assert cli("rules", "push", file(rule("login", "2/day"))).status == 0
    assert guard.rules == (Rule("login", **code | {"rate": "2/day"}),)
    shown = cli("rules", "show", "--json").json
    assert (shown["rules"][0]["path"], shown["rules"][0]["rate"]) == (["/login"], "2/day")
    assert shown["published"] == {"rules": [{"name": "login", "rate": "2/day"}]}


def test_pushed_limiter_and_view_make_no_rule(cli, make_guard, file):
    guard, other = make_guard(), make_guard()
    sms, count = guard.limiter("sms", "5/day", burst=2), site(guard, name="search")
    text = rule("sms", "9/hour") + rule("search", "3/day") + table("view:gone", "shadow = true")
    assert "every path" not in cli("rules", "push", file(text)).out
    assert (allowed(sms), count("/search"), count("/free"), served(other)) == (2, 3, 20, 20)
    shown = cli("rules", "show")
    assert shown.row("sms") == ["sms", "published", 'rate="9/hour"', "burst=2"]
    assert cli("rules", "show", "--json").json["unused"] == ["view:gone"]
    assert cli("reset", "sms", "k").status == 0  # the bucket of the published period
    assert allowed(sms) == 2


def test_push_points_out_a_new_rule_for_every_path(cli, make_guard, file):
    make_guard(Rule("login", **LOGIN))
    said = cli("rules", "push", file(rule("logn") + rule("b", more='path = "/b"'))).out
    warnings = [line for line in said.splitlines() if line.startswith("Rule")]
    assert warnings == ['Rule "logn" is not in the code, and applies to every path.']


def test_check_takes_changes_only_in_a_file_with_no_name(cli, file):
    text = table("login", "shadow = true", "key = false") + "[breakers.b]\nprobes = false"
    assert "It can only be pushed" in cli("check", file(text)).out
    assert 'rule "login"' in cli("check", file(f'name = "shop"\n{text}')).failure
    assert "quotes" in cli("check", file(table("login", 'shadow = "true"'))).failure
