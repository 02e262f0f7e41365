import socket

import pytest

from tests.cli.replay.logs import ANN, BOB, CAT, as_json, combined, rule, top


def test_tokens_come_back_on_the_logs_clock(replay):
    found = replay(rule(), [*map(combined, [0, 0, 1, 29, 30, 31, 3600]), combined(5, BOB)])
    assert found["requests"] == {"total": 8, "served": 5, "refused": 3, "blocked": 0, "exempt": 0}
    assert (found["from"], found["to"]) == (
        "2026-03-02T12:00:00+00:00",
        "2026-03-02T13:00:00+00:00",
    )
    its = found["rules"]["r"]
    assert (its["requests"], its["refused"], its["clients"], its["clients_refused"]) == (8, 3, 2, 1)
    row = {"key": ANN, "count": 3, "count_error": 0, "requests": 7, "log": "1.log", "line": 3}
    assert its["top"] == [row]
    assert found["notes"] == []


def test_rule_counts_only_its_paths_and_methods(replay):
    lines = [combined(target=it, method="POST") for it in ("/login", "//l%6Fgin/?a", "/other")]
    lines += [combined(target="/login"), combined(target="/login?_method=POST")]
    its = replay(rule(rate="1/day", path="/login", methods="POST"), lines)["rules"]["r"]
    assert (its["requests"], its["refused"]) == (3, 2)


def test_refused_request_spends_no_token_of_other_rules(replay):
    rules = rule("wide", "3/day") + rule("narrow", "1/day", path="/a")
    found = replay(rules, [combined(target=it) for it in ("/a", "/a", "/a", "/b", "/b", "/b")])
    assert {name: its["refused"] for name, its in found["rules"].items()} == {
        "wide": 1,
        "narrow": 2,
    }


def test_shadow_rule_names_its_clients_and_refuses_nothing(replay):
    rules = rule(rate="1/day", shadow=True, ban="1h") + rule("real", "3/day")
    found = replay(rules, [combined()] * 4 + [combined(client=BOB)] * 2)
    assert (top(found), top(found, "real")) == ({ANN: 2, BOB: 1}, {ANN: 1})
    assert (found["requests"]["refused"], found["rules"]["r"]["bans"]) == (1, 0)


def test_exempt_and_blocked_requests_reach_no_rule(replay):
    settings = f'exempt = ["/healthz", "{BOB}"]\nblocks = ["{CAT}"]\n'
    lines = [combined(target="/healthz"), combined(client=BOB), combined(client=CAT), combined()]
    found = replay(settings + rule(), lines * 3)
    assert found["requests"] == {"total": 12, "served": 2, "refused": 1, "blocked": 3, "exempt": 6}
    assert (found["rules"]["r"]["requests"], found["rules"]["r"]["clients"]) == (3, 1)


def test_calendar_window_ends_at_midnight_in_its_zone(replay):
    lines = [combined(hours * 3600) for hours in (0, 10.5, 10.9, 11, 11.5)]  # 23:00 UTC is 11
    found = replay(rule(rate="2/day", window="calendar", timezone="Europe/Berlin"), lines)
    assert [(row["count"], row["line"]) for row in found["rules"]["r"]["top"]] == [(1, 3)]


def test_ban_refuses_for_its_length(replay):
    lines = map(combined, [0, 0, 0, 120, 599, 600])
    its = replay(rule(rate="1/minute", ban="10m", ban_after=2), lines)["rules"]["r"]
    assert (its["refused"], its["bans"]) == (4, 1)


def test_cost_is_charged(replay):
    its = replay(rule(rate="10/day", cost=2.5), [combined()] * 5)["rules"]["r"]
    assert (its["refused"], its["lowest_rate"]["rate"]) == (1, "13/day")


def test_keys_with_their_own_rates_do_not_raise_the_lowest_rate(replay):
    lines = [combined(client=client) for client in [ANN] * 9 + [BOB] * 9 + [CAT] * 3]
    found = replay(rule(per_key={ANN: "5/minute", BOB: "unlimited"}), lines)
    assert top(found) == {ANN: 4, CAT: 1}
    assert found["rules"]["r"]["lowest_rate"] == {"rate": "3/minute", "burst": None, "clients": 1}


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"key": "header:X-Api-Key"}, "1.log has no header:x-api-key"),
        ({"key": ["ip", "cookie:id"]}, "1.log has no header:cookie"),
        ({"rate": None, "concurrency": 2}, "cannot replay concurrency"),
        ({"rate": None, "breaker": True}, "cannot replay breaker"),
        ({"wait": "1s"}, "has a wait"),
        ({"methods": "WEBSOCKET"}, "WebSocket"),
        ({"charge_when": "status == 401"}, "its charge_when is a callable"),
        ({"when": "(code)"}, "its when is a callable"),
        ({"rate": "(code)"}, "its rate is a callable"),
        ({"key": ["ip", "(code)"]}, "its key is a callable"),
        ({"name": "view:shop.login"}, "only the app can route"),
    ],
)
def test_rule_that_cannot_be_replayed_is_named_and_refuses_nothing(replay, settings, why):
    found = replay(rule(**{"rate": "1/day"} | settings) + rule("other"), [combined()] * 3)
    assert why in found["not_replayed"][settings.get("name", "r")]
    assert list(found["rules"]) == ["other"]
    assert found["requests"]["refused"] == found["rules"]["other"]["refused"] == 1


def test_rate_is_replayed_without_the_settings_that_need_a_server(replay):
    rules = "[overload]\n" + rule(concurrency=1, adaptive=True, deadline="1ms")
    found = replay(rules, [combined()] * 3)
    assert top(found) == {ANN: 1}
    assert found["notes"] == [
        "Rule r: its rate is replayed, but not concurrency, deadline, adaptive."
    ]


def test_rule_skips_only_the_log_that_lacks_its_key(replay):
    rules = rule(key="header:X-Api-Key")
    found = replay(rules, [combined()] * 5, [as_json(), *[as_json(http_x_api_key="k")] * 3])
    assert (found["rules"]["r"]["requests"], found["rules"]["r"]["refused"]) == (4, 1)
    assert "requests left out: 5, as 1.log has no header:x-api-key" in found["notes"][0]


def test_published_rules_need_no_name_and_a_partial_one_is_named(replay):
    rules = rule(burst=False) + rule("login", None, shadow=True)
    found = replay(rules, [combined()] * 3, head="")
    assert top(found) == {ANN: 1}
    assert "--base" in found["not_replayed"]["login"]
    assert "names no guard" in found["notes"][0]


def test_published_rules_change_those_of_a_base(replay, tmp_path):
    base = f'name = "api"\nexempt = ["{BOB}"]\n' + rule(path="/a", wait="1s") + rule("kept")
    (tmp_path / "base.toml").write_text(base)
    lines = [combined(0, client, target) for client in (ANN, BOB) for target in ("/a", "/a", "/b")]
    found = replay(rule(rate="1/day", wait=False), lines, head="", options=["--base", "base.toml"])
    assert (found["rules"]["r"]["requests"], top(found), top(found, "kept")) == (2, {ANN: 1}, {})


@pytest.mark.parametrize("head", ["", 'name = "api"\n'])
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (rule(rate="1/minuet"), 'did you mean "minute"?'),
        (rule(pth="/"), 'did you mean "path"?'),
        (rule() + rule(), "name is taken"),
        ("exmpt = []\n" + rule(), 'did you mean "exempt"?'),
        ("", "has no rules"),
    ],
)
def test_mistake_in_the_rules_is_an_error(run, rules, message, head):
    assert message in run(rules, [combined()], head=head).failure


def test_servers_and_state_are_never_touched(replay, tmp_path, state_dir, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = "{}:{}".format(*server.getsockname())
        monkeypatch.setenv("PYGUARD_REDIS", f"redis://{address}")
        monkeypatch.setenv("PYGUARD_ZOOKEEPER", address)
        monkeypatch.setenv("PYGUARD_ENABLED", "false")
        settings = f'redis = "redis://{address}"\nzookeeper = "{address}"\nstate_dir = "live"\n'
        assert top(replay(settings + rule(), [combined()] * 3)) == {ANN: 1}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not state_dir.exists()
    assert not (tmp_path / "live").exists()


def test_running_guard_of_the_same_name_neither_gives_nor_loses_tokens(replay, make_guard):
    guard = make_guard({"name": "r", "rate": "2/day"}, name="api")
    assert guard.buckets("r").allow(ANN)
    assert top(replay(rule(rate="2/day"), [combined()] * 3)) == {ANN: 1}
    assert guard.buckets("r").peek(ANN).remaining == 1
    assert guard.stats()["requests"]["served"] == 0


def test_evictions_are_noted(replay):
    lines = [combined(client=f"10.0.{n // 250}.{n % 250}") for n in range(3000)]
    found = replay(rule(rate="5/day"), lines, head='name = "api"\nmax_keys = 1\n')
    assert "Raise max_keys" in found["notes"][0]


def test_guards_settings_are_not_published_over_a_base(replay, tmp_path):
    (tmp_path / "base.toml").write_text(rule())
    rules = f'exempt = ["{ANN}"]\n' + rule(rate="1/day")
    found = replay(rules, [combined()] * 3, head="", options=["--base", "base.toml"])
    assert top(found) == {ANN: 2}
    assert found["notes"] == ["Left out of rules.toml, since they cannot be published: exempt."]
