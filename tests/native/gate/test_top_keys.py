"""The heaviest and the most refused keys of each rule."""

import json
import os
import pickle
import random
import re
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyguard import Guard, Overload, RateLimited, Rule
from pyguard.guard import parts_of
from pyguard.middleware import WSGIMiddleware
from pyguard.testing import FakeClock
from tests.support.clients import PEER, make_environ
from tests.support.processes import shared_numbers

SECRET = "sk-live-51Hx"
PLENTY = "1,000,000/second"
BY_KEY = {"key": "header:X-Key"}
FINGERPRINT = "fp:[0-9a-f]{16}"


def top(guard, name="api"):
    found = guard.stats()["top"]
    lists = found["rules"][name] if name else found["overload"]
    return tuple(
        {row["key"]: row["count"] for row in lists[its]} for its in ("heaviest", "refused")
    )


def sender(guard):
    """Faster than a client, for tests of many requests."""
    app, environ = WSGIMiddleware(lambda *_: [], guard), make_environ()
    return lambda key, path="/": app(environ | {"HTTP_X_KEY": key, "PATH_INFO": path}, lambda *_: 0)


def test_addresses_are_listed_by_their_requests_and_their_refusals(serve):
    client = serve(Rule("api", rate="2/hour"))
    for peer, count in ("192.0.2.1", 1), ("192.0.2.2", 5), ("2001:db8::7", 2), ("2001:db8::8", 1):
        client.statuses(count, peer=peer)
    heaviest, refused = top(client.guard)
    assert list(heaviest.items()) == [("192.0.2.2", 5), ("2001:db8::/64", 3), ("192.0.2.1", 1)]
    assert list(refused.items()) == [("192.0.2.2", 3), ("2001:db8::/64", 1)]


def test_refusal_is_listed_only_under_the_rule_that_refused(serve):
    client = serve(Rule("api", rate="9/hour"), Rule("tight", rate="1/hour"))
    client.statuses(3)
    assert top(client.guard) == ({PEER: 3}, {})
    assert top(client.guard, "tight") == ({PEER: 3}, {PEER: 2})


def test_shadow_refusals_are_listed(serve):
    client = serve(Rule("api", rate="1/hour", shadow=True))
    assert client.statuses(3) == [200] * 3
    assert top(client.guard) == ({PEER: 3}, {PEER: 2})


@pytest.mark.parametrize("limit", [{"rate": "1/hour", "key": "global"}, {"concurrency": 1}])
def test_limit_that_all_share_lists_the_addresses_that_it_refuses(serve, limit):
    client = serve(Rule("api", **limit))
    call = client.start().admitted()
    client.statuses(2, peer="192.0.2.9")
    call.finish()
    assert top(client.guard) == ({}, {"192.0.2.9": 2})


@pytest.mark.parametrize("key", ["header:X-Key", ["ip", "header:X-Key"], lambda _: SECRET])
def test_other_keys_are_hidden_even_in_the_state_file(serve, state_dir, key):
    client = serve(Rule("api", rate="1/hour", key=key), clock=None)
    client.statuses(2, headers={"X-Key": SECRET})
    ([(heavy, _)], [(refused, _)]) = (each.items() for each in top(client.guard))
    assert heavy == refused
    assert re.fullmatch(FINGERPRINT, heavy)
    assert SECRET not in json.dumps(client.guard.stats())
    [file] = state_dir.glob("*.pyguard")
    assert SECRET.encode() not in file.read_bytes()


def test_request_without_the_key_is_listed_by_its_address(serve):
    client = serve(Rule("api", rate="1/hour", **BY_KEY))
    client.statuses(2)
    client.get(peer=None)
    assert top(client.guard) == ({PEER: 2, "(no address)": 1}, {PEER: 1})


KEYS = [  # the setting, the request, how it is listed, and `refusal.key`
    ("ip", {}, PEER, PEER),
    ("header:X-Key", {"headers": {"X-Key": " caf\xc3\xa9 "}}, "café", "café"),
    ("header:X-Key", {}, PEER, PEER),
    ("query:k", {"target": "/a?k=x+y"}, "x y", "x y"),
    ("cookie:k", {"headers": {"Cookie": "j=1; k=2"}}, "2", "2"),
    ("param:id", {"target": "/007"}, "7", "7"),
    (["ip", "query:k"], {"target": "/a?k=x+y"}, f"{PEER} 'x y'", (PEER, "x y")),
    (lambda _: (7, b"\xff"), {}, r"7 '\xff'", ("7", b"\xff")),
    (lambda _: "\udc80", {}, r"\udc80", "\udc80"),
]


@pytest.mark.parametrize(("key", "sent", "shown", "itself"), KEYS)
def test_show_keys_lists_a_key_as_text_and_the_refusal_has_it(serve, key, sent, shown, itself):
    seen = []
    rule = Rule("api", path="/<id>", rate="1/hour", key=key, show_keys=True)
    client = serve(rule, on_refusal=lambda _, refusal: seen.append(refusal.key))
    assert client.statuses(2, **{"target": "/a", **sent}) == [200, 429]
    assert top(client.guard) == ({shown: 2}, {shown: 1})
    assert seen == [itself]


def test_refusal_names_the_repeated_value_that_was_refused(serve):
    seen = []
    rule = Rule("api", rate="1/hour", key="query:k", show_keys=True)
    client = serve(rule, on_refusal=lambda _, refusal: seen.append(refusal.key))
    assert [client.get(target).status for target in ("/?k=b", "/?k=a&k=b")] == [200, 429]
    assert (seen, top(client.guard)[1]) == (["b"], {"b": 1})


def test_keys_of_blocks_limiters_and_shared_limits(serve):
    seen = []
    rule = Rule("api", rate="0/hour", key="global")
    client = serve(rule, on_refusal=lambda _, refusal: seen.append(refusal.key))
    client.guard.block("192.0.2.0/24")
    assert (client.get(peer="192.0.2.5").status, client.get().status) == (403, 429)
    assert seen == ["192.0.2.5", None]
    with pytest.raises(RateLimited) as caught:
        client.guard.limiter("sms", "0/hour").acquire("+15550100")
    assert caught.value.key == "+15550100"
    assert "+15550100" not in repr(caught.value)


def test_pickled_refusal_keeps_all_but_its_key(make_guard):
    with pytest.raises(RateLimited) as caught:
        make_guard().limiter("sms", "0/hour").acquire(SECRET)
    caught.value.cause = "ban"
    data = pickle.dumps(caught.value)
    assert SECRET.encode() not in data
    copy = pickle.loads(data)
    assert (str(copy), copy.name, copy.cause, copy.key) == (str(caught.value), "sms", "ban", None)
    assert caught.value.key == SECRET


def test_keys_callable_runs_once_for_a_request(serve):
    calls = []
    parts = [lambda _: calls.append(1) or "a", lambda _: calls.append(2) or "b"]
    client = serve(Rule("api", rate="1/hour", key=parts, show_keys=True))
    client.statuses(2)
    assert (calls, top(client.guard)[1]) == ([1, 2, 1, 2], {"a b": 1})


def test_long_key_is_cut_and_keeps_its_fingerprint(serve):
    client = serve(Rule("api", rate="9/hour", show_keys=True, **BY_KEY))
    for end in "ab":
        client.get(headers={"X-Key": "k" * 5000 + end})
    assert [
        bool(re.fullmatch(rf"k{{50}}\.\.\. {FINGERPRINT}", its)) for its in top(client.guard)[0]
    ] == [True] * 2


def test_turning_show_keys_off_hides_those_that_are_listed(serve):
    client = serve(Rule("api", rate="9/hour", show_keys=True, **BY_KEY))
    client.get(headers={"X-Key": SECRET})
    client.guard.publish('[[rules]]\nname = "api"\nshow_keys = false')
    [key] = top(client.guard)[0]
    assert re.fullmatch(FINGERPRINT, key)


def test_turning_show_keys_on_shows_a_listed_key_at_its_next_request(serve):
    client = serve(Rule("api", rate="1/hour", **BY_KEY))
    client.statuses(20, headers={"X-Key": "acme"})
    client.guard.publish('[[rules]]\nname = "api"\nshow_keys = true')
    client.get(headers={"X-Key": "acme"})
    assert top(client.guard) == ({"acme": 21}, {"acme": 20})


def test_text_of_a_key_leaves_the_state_file_with_its_count(make_guard, state_dir, clock):
    guard = make_guard(Rule("api", rate=PLENTY, show_keys=True, **BY_KEY), clock=None)
    parts_of(guard).attachment.use_clock(clock._buffer)
    send, [file] = sender(guard), state_dir.glob("*.pyguard")
    send(SECRET)
    assert SECRET.encode() in file.read_bytes()
    clock.advance(3600)
    send("another")
    assert SECRET.encode() not in file.read_bytes()


def test_lists_cover_the_last_half_hour_to_hour(serve, clock):
    client = serve(Rule("api", rate=PLENTY))
    for _ in range(4):
        client.statuses(3)
        clock.advance(1800)
    client.get()
    assert top(client.guard)[0] == {PEER: 4}
    clock.advance(3600)
    assert top(client.guard)[0] == {}
    client.get()
    assert top(client.guard)[0] == {PEER: 1}


def test_reset_empties_the_lists(serve):
    client = serve(Rule("api", rate="1/hour"))
    client.statuses(3)
    client.guard.reset()
    assert top(client.guard) == ({}, {})
    client.get()
    assert top(client.guard) == ({PEER: 1}, {})


def test_workers_share_the_lists(make_guard, workers):
    guard = make_guard(Rule("api", rate=PLENTY, show_keys=True, **BY_KEY))
    send = sender(guard)
    send("first")
    workers.race(4, lambda _: len([send(f"key{number % 3}") for number in range(6000)]))
    assert top(guard)[0] == {"key0": 8000, "key1": 8000, "key2": 8000}


def test_workers_that_bring_a_new_key_at_once_lose_none_of_its_count(make_guard, workers, clock):
    guard = make_guard(Rule("api", rate=PLENTY, show_keys=True, **BY_KEY))
    send, keys = sender(guard), [f"key{number}" for number in range(100)]

    def send_in_step(me, reached):
        for number, key in enumerate(keys, 1):
            reached[me] = number
            while reached[1 - me] < number:
                os.sched_yield()
            send(key)

    for _ in range(20):
        clock.advance(3600)
        send(keys[0])  # it empties the lists, and that would race too
        workers.race(2, partial(send_in_step, reached=shared_numbers(2)))
        assert top(guard)[0] == dict.fromkeys(keys, 2) | {keys[0]: 3}


@pytest.mark.parametrize("key", ["ip", "global"])
def test_request_that_comes_too_late_is_listed_under_shedding(serve, key):
    client = serve(overload=Overload(0.1, key=key), trusted_proxies=[PEER])
    late = {"X-Request-Timeout-Ms": "0", "X-Forwarded-For": "192.0.2.1"}
    assert client.get(headers=late).status == 503
    assert top(client.guard, None)[1] == {"192.0.2.1": 1}


def test_every_key_with_one_percent_is_listed_among_a_million_others(make_guard):
    """One is there all along, and the others come only at the start, the middle or the end."""
    guard = make_guard(Rule("api", rate=PLENTY, show_keys=True, **BY_KEY))
    chance, share = random.Random(1), 10_417
    spans = {"steady": (0, 1), "early": (0, 0.1), "middle": (0.5, 0.5001), "late": (0.9, 1)}
    requests = [(chance.uniform(*span), key) for key, span in spans.items() for _ in range(share)]
    requests += [(number / 1e6, str(number)) for number in range(1_000_000)]
    send = sender(guard)
    for _, key in sorted(requests):
        send(key)
    heaviest = top(guard)[0]
    assert all(0.95 * share <= heaviest[key] <= share for key in spans), heaviest


def test_flood_under_one_rule_spares_the_list_of_a_quiet_one(make_guard):
    rules = [Rule(its, path=f"/{its}", rate=PLENTY, show_keys=True, **BY_KEY) for its in "ab"]
    guard = make_guard(*rules)
    send = sender(guard)
    for number in range(200_000):
        send(str(number), "/a")
        if number % 1000 == 0:
            send(f"key{number // 1000 % 100}", "/b")
    assert top(guard, "b")[0] == {f"key{number}": 2 for number in range(100)}


@settings(max_examples=10)
@given(st.integers(1, 8), st.floats(0.05, 2), st.integers(), st.booleans())
def test_counts_are_never_high_and_those_of_heavy_keys_are_close(rules, skew, seed, in_runs):
    chance, clock = random.Random(seed), FakeClock()
    names = [f"r{number}" for number in range(rules)]
    made = [Rule(its, path=f"/{its}", rate=PLENTY, show_keys=True, **BY_KEY) for its in names]
    requests = [
        (chance.choice(names), f"{chance.paretovariate(skew):.0f}"[:40]) for _ in range(30_000)
    ]
    with Guard("test", made, clock=clock, max_keys=1000) as guard:
        send = sender(guard)
        for name, key in sorted(requests) if in_runs else requests:
            send(key, f"/{name}")
            clock.advance(0.05)
        for name in names:
            true, listed = Counter(key for its, key in requests if its == name), top(guard, name)[0]
            assert all(count <= true[key] for key, count in listed.items())
            heavy = [key for key, count in true.items() if count >= true.total() / 100]
            assert all(listed[key] >= 0.95 * true[key] for key in heavy)
