import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyguard.cli.replay import clients, run
from tests.cli.replay.logs import ANN, BOB, as_json, combined, rule, top

SHOW = ["--show-keys"]


def test_many_clients_are_sampled_and_refusals_stay_exact(replay, monkeypatch):
    monkeypatch.setattr(run, "MAX_CLIENTS", 500)
    lines = [
        combined(n, f"10.0.{n // 250}.{n % 250}") for n in range(3000) for _ in range(1 + n % 3)
    ]
    found = replay(rule(), lines)
    its = found["rules"]["r"]
    assert (its["sampled_one_in"], its["refused"], its["clients_refused"]) == (8, 1000, 1000)
    assert its["clients"] == pytest.approx(3000, rel=0.15)
    assert its["lowest_rate"] == {"rate": "3/minute", "burst": None, "clients": its["clients"] // 8}
    assert "estimated from 1 client in 8" in found["notes"][0]


def test_sample_has_every_request_of_its_clients_and_never_passes_its_size():
    sample = clients.Sample([], 100)
    for _ in range(3):
        for number in range(2000):
            sample.add((f"={number}",), 0, False, False)
            assert len(sample.clients) <= 100
    assert {sample.requests_of(client) for client in sample.clients} == {3}


def test_most_refused_clients_are_found_among_very_many(monkeypatch):
    monkeypatch.setattr(clients, "MAX_REFUSED", 100)
    light = [(f"={number}",) for number in range(10_000)]
    stream = light + [("=ann",)] * 900 + [("=bob",)] * 300
    random.Random(1).shuffle(stream)
    stream += [("=late",)] * 600
    refused, truth = clients.MostRefused(), Counter(stream)
    for client in stream:
        refused.add(client, "log", 1)
        assert len(refused.clients) <= 100
    assert [client for client, _ in refused.top(3)] == [("=ann",), ("=late",), ("=bob",)]
    assert 0 < refused.missed <= 2 * len(stream) / 100
    for client, its in refused.clients.items():
        assert its.count <= truth[client] <= its.count + its.missed


def test_counts_that_may_be_short_are_noted(replay, monkeypatch):
    monkeypatch.setattr(clients, "MAX_REFUSED", 10)
    found = replay(rule(rate="0/day"), [combined(client=f"10.0.0.{n}") for n in range(50)])
    assert found["rules"]["r"]["clients_refused"] == 50
    assert "may be short by 4" in found["notes"][0]


def test_ipv6_clients_are_their_networks(replay):
    addresses = ["2001:db8::1", "2001:DB8:0::2:54321", "[2001:db8::3]:80", "2001:db8:1::1"]
    addresses += [ANN, f"::ffff:{ANN}", ANN]
    found = replay(rule(), [combined(client=each) for each in addresses])
    assert top(found) == {"2001:db8::/64": 1, ANN: 1}


def test_global_rule_has_one_client(replay):
    found = replay(rule(key="global"), [combined(), combined(client=BOB), combined()])
    assert top(found) == {"global": 1}


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_keys_are_hidden_unless_asked_for(run, options):
    rules = rule(key=["ip", "query:token"])
    lines = [combined(target="/?token=s3cret")] * 3 + ["junk /?token=s3cret " + "k" * 32]
    hidden = run(rules, lines, options=options).out
    assert (f"{ANN} ***" in hidden, "s3cret" in hidden, "kkk" in hidden) == (True, False, False)
    assert run(rules, lines, options=options + SHOW).out.count("s3cret") == 2


def test_long_keys_are_cut_and_stay_apart(replay):
    lines = [combined(agent="a" * 5000 + end) for end in "xxxyyyy"]
    found = top(replay(rule(key="header:User-Agent"), lines, options=SHOW))
    assert list(found.values()) == [2, 1]
    assert all(len(key) < 120 for key in found)


def test_header_is_one_key_in_either_format(replay):
    lines = [combined(agent="caf\\xC3\\xA9"), combined(agent="café"), as_json(user_agent="café")]
    assert top(replay(rule(key="header:User-Agent"), lines, options=SHOW)) == {"café": 1}


VALUES = st.sampled_from(
    ["", "7", "007", "+7", "%37", "7.json", "a", "a.json", "A", "é", "%C3%A9", '"a"', "a b", ANN]
)
KEYS = ["query:k", "cookie:k", "header:K", "param:k", "param:rest", ["param:k", "ip", "header:K"]]


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(KEYS), st.lists(st.tuples(VALUES, st.sampled_from([ANN, BOB])), min_size=1))
def test_clients_are_told_apart_as_the_gate_does(replay, key, requests):
    """Under one token a day, the gate serves one request for each bucket."""
    lines = [
        as_json(0, client, f"/{value}?k={value}", http_k=value, http_cookie=f"a=1; k={value}")
        for value, client in requests
    ]
    path = "/<path:rest>" if key == "param:rest" else "/<k>" if "param:k" in key else "*"
    found = replay(rule(rate="1/day", key=key, path=path), lines, options=["--top", 100])
    its = found["rules"]["r"]
    assert its["clients"] == its["requests"] - its["refused"]
    assert all(row["count"] == row["requests"] - 1 for row in its["top"])


def test_both_values_of_a_repeated_key_need_the_lowest_rate(replay):
    lines = [combined(target=f"/?k={first}&k=z") for first in "abc"]
    its = replay(rule(key="query:k"), lines)["rules"]["r"]
    assert (its["refused"], its["lowest_rate"]["rate"]) == (1, "3/minute")


@pytest.mark.parametrize(("last", "notes"), [("/", 1), ("/?k=v", 0)])
def test_key_that_no_request_has_is_noted(replay, last, notes):
    found = replay(rule(key="query:k"), [*[combined()] * 3, combined(target=last)])
    assert ["no request in the logs has its key" in note for note in found["notes"]] == [
        True
    ] * notes


def test_rule_with_show_keys_shows_only_its_own(replay):
    rules = rule(key="query:a", show_keys=True) + rule("other", "1/day", key="query:b", shadow=True)
    found = replay(rules, [combined(target="/?a=acme&b=s3cret")] * 3)
    assert (top(found), top(found, "other")) == ({"acme": 1}, {"***": 1})
