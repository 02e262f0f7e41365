"""Windows, bans and ``per_key`` in the command."""

import pytest

from pyguard import Rule
from tests.redis.hosts import has_debits
from tests.support.clients import PEER
from tests.support.waiting import wait_until

SECRET = "sk-live-51Hx"
PLAN = Rule(
    "plan",
    rate=lambda _: "2/year",
    key="header:X-Api-Key",
    window="calendar",
    per_key={SECRET: "5/year"},
)


@pytest.fixture(params=["host", pytest.param("redis", marks=pytest.mark.servers)])
def make_client(request, make_client):
    if request.param == "host":
        return make_client
    url = request.getfixturevalue("redis_server").url
    return lambda *rules: make_client(*rules, redis=url, redis_timeout=20)


def test_ban_is_explained_shown_and_lifted(cli, make_client):
    client = make_client(Rule("login", rate="1/hour", ban="1d"))
    client.statuses(3)
    wait_until(lambda: "redis" not in client.guard.stats() or not has_debits(client.guard))
    [found] = cli("explain", "GET", "/", "-c", PEER, "--json").json["rules"]
    assert (found["verdict"], round(found["banned_for"] / 86400, 1)) == ("ban", 1)
    assert cli("explain", "GET", "/", "-c", PEER).row("login")[-2:] == ["refuse:", "ban"]
    assert "rate 1, ban 1" in cli("status").out
    assert cli("reset", "login", PEER).status == 0
    assert client.statuses(2) == [200, 429]
    wait_until(lambda: "redis" not in client.guard.stats() or not has_debits(client.guard))
    assert cli("reset", "login").status == 0
    assert client.get().status == 200


def test_named_keys_window_is_explained_and_reset(cli, make_client):
    client = make_client(PLAN)
    client.statuses(2, headers={"X-Api-Key": SECRET})
    explained = cli("explain", "GET", "/", "-H", f"X-Api-Key: {SECRET}").out
    assert "3 of 5 (this year, for " in explained
    assert "this key has a rate of its own, from per_key" in explained
    assert cli("reset", "plan", SECRET).status == 0
    assert client.guard.buckets("plan").peek(SECRET).remaining == 5
    assert "give the client's --rate" in cli("reset", "plan", "other").failure


def test_pushed_entries_apply_and_are_only_counted(cli, make_client, tmp_path):
    client = make_client(PLAN)
    (path := tmp_path / "change.toml").write_text(
        f'[[rules]]\nname = "plan"\nper_key = {{ {SECRET} = false, "{SECRET}2" = "7/year" }}'
    )
    assert "per_key=(1 keys)" in cli("rules", "show").out
    assert cli("rules", "push", path).status == 0
    assert client.guard.rules[0].per_key[f"{SECRET}2"] == "7/year"
    assert SECRET not in cli("rules", "show").out
    for key, limits in (SECRET, []), (f"{SECRET}2", [7]):
        [found] = cli("explain", "GET", "/", "-H", f"X-Api-Key: {key}", "--json").json["rules"]
        assert [bucket["limit"] for bucket in found["buckets"]] == limits


def test_calendar_limiter_is_reset(cli, make_client):
    quota = make_client().guard.limiter("quota", "3/year", window="calendar", timezone="Asia/Tokyo")
    quota.charge("ann", 9)
    assert cli("reset", "quota", "ann").status == 0
    assert quota.peek("ann").remaining == 3
