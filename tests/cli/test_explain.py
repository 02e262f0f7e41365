import pytest

from pyguard import Rule
from tests.support.clients import PEER
from tests.support.waiting import wait_until


def verdicts(result):
    return {rule["name"]: rule["verdict"] for rule in result.json["rules"]}


@pytest.mark.parametrize("has_redis", [False, True])
def test_it_shows_what_remains_and_spends_and_counts_nothing(cli, make_client, request, has_redis):
    redis = request.getfixturevalue("redis_server").url if has_redis else None
    client = make_client(
        Rule("address", rate="5/day; 9/week"),
        Rule("scan", path="/scan/<id>", rate="2/day", key=["header:X-Device", "param:id"]),
        Rule("other", path="/other", rate="1/day"),
        redis=redis,
        redis_timeout=20,
    )
    client.statuses(2, "/scan/7", headers={"X-Device": "é".encode().decode("latin-1")})
    before = client.guard.stats()
    for _ in range(2):
        words = ["explain", "GET", "/scan/007", "--client", PEER, "-H", "X-Device: é"]
        address, scan = cli(*words, "--json").json["rules"]
        assert [bucket["remaining"] for bucket in address["buckets"]] == [3, 7]
        assert (address["key"], address["verdict"]) == ([f"ip={PEER}"], "pass")
        assert (scan["key"][1], scan["verdict"]) == ("param:id=7", "rate")
        assert 43000 < scan["buckets"][0]["retry_after"] <= 43200
    assert cli(*words).row("scan")[-4:] == ["12", "h", "refuse:", "rate"]
    assert client.guard.stats() == before


def test_it_sees_what_other_hosts_spent_and_says_when_it_cannot(
    cli, make_client, redis_server, tmp_path
):
    rule, options = Rule("r", rate="1/day"), {"redis": redis_server.url, "redis_timeout": 20}
    make_client(rule, **options)
    make_client(rule, state_dir=tmp_path / "other", **options).get()
    assert verdicts(cli("explain", "GET", "/", "-c", PEER, "--json")) == {"r": "rate"}
    redis_server.stop()
    assert "as this host last knew them" in cli("explain", "GET", "/").out


def test_it_follows_proxies_exemptions_and_missing_values(cli, make_guard):
    key = ["ip", "query:q", "header:Authorization", "cookie:sid"]
    make_guard(Rule("r", rate="1/s", key=key), exempt=["/up"], trusted_proxies=["127.0.0.1"])
    headers = ["-H", "X-Forwarded-For: 2001:db8::7", "-H", "Authorization: s3cret"]
    assert cli("explain", "GET", "/?q=a+b", *headers, "--json").json["rules"][0]["key"] == [
        "ip=2001:db8::/64",
        "query:q=a b",
        "header:Authorization=***",
        "cookie:sid is missing, so 2001:db8::/64",
    ]
    assert cli("explain", "GET", "https://example.test/up").out == "The request is exempt.\n"


def test_it_names_each_verdict_and_what_only_code_knows(cli, make_client):
    client = make_client(
        Rule("slot", concurrency=1),
        Rule("route", breaker=True),
        Rule("trial", rate="0/s", shadow=True),
        Rule("patient", rate="1/hour", key="global", wait="2h"),
        Rule("plan", rate=lambda request: "9/s"),
        Rule("user", rate="9/s", key=lambda request: "me", when=lambda request: False),
    )
    client.start().admitted()
    client.guard.breaker("route").force("open")
    result = cli("explain", "GET", "/", "--json")
    assert list(verdicts(result).values()) == [
        *("slot", "breaker", "shadow", "wait", "unknown", "unknown")
    ]
    assert [note.split()[1:4:2] for note in result.json["notes"]] == [
        ["plan:", "rate"],
        ["user:", "when="],
        ["user:", "key"],
    ]


def test_rule_that_denies_in_an_outage_is_not_said_to_pass(cli, make_client, redis_server):
    rules = Rule("strict", rate="9/s", on_outage="deny"), Rule("loose", rate="9/s")
    client = make_client(*rules, redis=redis_server.url)
    redis_server.stop()
    assert cli("status").row("Redis") == ["Redis", "not", "contacted", "yet"]
    wait_until(lambda: client.get().status == 503 and "DOWN," in cli("status").row("Redis"))
    assert verdicts(cli("explain", "GET", "/", "--json")) == {"strict": "outage", "loose": "pass"}


@pytest.mark.parametrize("cap", [{"concurrency_per_key": 1}, {"concurrency": "auto"}])
def test_it_says_which_slots_it_cannot_see(cli, make_guard, cap):
    make_guard(Rule("r", **cap))
    assert "Rule r: a slot is taken to be free." in cli("explain", "GET", "/").out


def test_it_shows_values_as_they_were_typed(cli, make_guard):
    key = ["header:X_Name", "query:é", "query:q", "cookie:é", "param:p"]
    make_guard(Rule("r", path="/<p>", rate="1/s", key=key))
    words = ["/日本?é=Zoë&q=Zo%C3%AB", "-H", "x-name: Zoë 日本", "-H", "Cookie: é=1"]
    assert cli("explain", "GET", *words, "--json").json["rules"][0]["key"] == [
        *("header:X_Name=Zoë 日本", "query:é=Zoë", "query:q=Zoë", "cookie:é=***", "param:p=日本")
    ]


def test_it_shows_the_values_that_the_gate_counts_by(cli, make_guard):
    make_guard(
        Rule("r", path="/<id>", rate="1/s", key=["param:id", "query:q"]),
        Rule("slots", concurrency=1, key=lambda request: "me"),
    )
    found = cli("explain", "GET", "/007.json?q=a&q=b&q=c", "--json").json["rules"]
    assert [rule["key"] for rule in found] == [["param:id=7", "query:q=a", "query:q=c"], ["(code)"]]


def test_unlimited_key_passes(cli, make_guard):
    make_guard(Rule("r", rate="0/s", per_key={PEER: "unlimited"}))
    for words in ("GET", "/", "-c", PEER), ("r", PEER):
        assert verdicts(cli("explain", *words, "--json")) == {"r": "pass"}


def test_it_agrees_with_the_gate_on_formats_overrides_and_preflights(cli, make_client):
    client = make_client(
        Rule("delete", path="/users/<id>", methods="DELETE", rate="1/day", key="param:id"),
        Rule("all", path="/login", rate="1/day", breaker=True),
    )
    client.get("/users/7", method="DELETE")
    result = cli("explain", "POST", "/users/7.json?_method=delete", "--json")
    assert verdicts(result) == {"delete": "rate"}

    client.get("/login")
    client.guard.breaker("all").force("open")
    asks = {"Origin": "https://a.test", "Access-Control-Request-Method": "POST"}
    words = ["explain", "OPTIONS", "/login.json", "-c", PEER, "--json"]
    words += [f"-H{name}: {value}" for name, value in asks.items()]
    for verdict, status in [("pass", 200), ("rate", 429)]:
        assert verdicts(cli(*words)) == {"all": verdict}
        assert client.get("/login.json", method="OPTIONS", headers=asks).status == status
