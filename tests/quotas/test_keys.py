"""Keys that people give: ``per_key`` and ``guard.buckets``."""

import pickle
import traceback
import zlib

import pytest

from pyguard import ConfigError, Guard, Rule
from tests.support.clients import PEER, WSGIClient

SECRET = "sk-live-51Hx"
# A rule's key, a request, and the same key as a person gives it.
KEYS = [
    ("ip", {}, PEER),
    ("ip", {"peer": "2001:db8::1"}, " 2001:DB8::ffff"),
    ("ip", {}, f"::ffff:{PEER}"),
    ("header:Key", {"headers": {"Key": " acme"}}, "acme "),
    ("header:Key", {"headers": {"Key": "zo\xc3\xab"}}, "zoë"),
    ("header:Key", {"headers": {"Key": "42"}}, 42),
    ("header:Key", {"headers": {"Key": "acme"}}, b"acme"),
    ("query:key", {"target": "/x?key=zo%C3%AB+b"}, "zoë b"),
    ("cookie:key", {"headers": {"Cookie": "key=acme"}}, "acme"),
    ("param:id", {"target": "/007"}, "+7"),
    (lambda request: (request.method, 7), {}, ("GET", 7)),
    (["ip", "header:Key"], {"headers": {"Key": "a b"}}, (PEER, "a b")),
    (["global", "ip", "header:Key"], {"headers": {"Key": "a b"}}, f"{PEER} 'a b'"),
]


def api(**settings):
    return Rule("api", **{"rate": "1/day", "key": "header:Key"} | settings)


def served(client, key, tries=6):
    return client.statuses(tries, headers={"Key": key}).count(200)


@pytest.mark.parametrize(("key", "sent", "given"), KEYS)
def test_given_key_names_the_bucket_of_the_request(serve, key, sent, given):
    client, sent = (
        serve(api(path="/<id>", key=key, per_key={given: "3/day"})),
        {"target": "/x"} | sent,
    )
    buckets = client.guard.buckets("api")
    assert client.get(**sent).status == 200
    assert buckets.charge(given).remaining == 1
    assert [client.get(**sent).status for _ in "ab"] == [200, 429]
    buckets.reset(given)
    assert client.get(**sent).status == 200


def test_named_keys_have_their_own_rates(anywhere):
    per_key = {
        "acme": "3/day; 9/week",
        "ours": "Unlimited",
        "also": None,
        "gone": 0,
        "pair": (2, 999),
    }
    client = WSGIClient(anywhere(api(per_key=per_key)))
    assert [served(client, key) for key in (*per_key, "other")] == [3, 6, 6, 0, 2, 1]
    assert "RateLimit" not in client.get(headers={"Key": "ours"}).headers


def test_named_key_wins_over_a_callable_even_one_that_fails(serve):
    def plan(request):
        return {"acme": "1/day", "free": "2/day", "ours": "unlimited"}[request.headers["Key"]]

    client = serve(api(rate=plan, per_key={"acme": "3/day", "lost": "4/day"}))
    assert [served(client, key) for key in ("acme", "free", "ours", "lost")] == [3, 2, 6, 4]
    assert client.guard.buckets("api").peek("lost").remaining == 0


def test_unlimited_key_in_a_second_value_does_not_free_the_first(serve):
    client = serve(api(key="query:key", per_key={"ours": "unlimited"}))
    for target in "/?key=a&key=ours", "/?key=ours&key=b":
        assert client.statuses(2, target) == [200, 429]


def test_address_in_a_header_does_not_reach_the_entry_of_no_header(serve):
    client = serve(api(per_key={PEER: "5/day"}))
    assert client.statuses(2) == [200, 429]


def test_published_entries_add_to_the_codes_and_keep_the_tokens_used(serve):
    client = serve(api(per_key={"acme": "2/day", "beta": "2/day", "kept": "2/day"}))
    assert served(client, "acme") == 2
    text = (
        '[[rules]]\nname = "api"\n[rules.per_key]\nacme = "5/day"\n"New.Co" = "4/day"\nbeta = false'
    )
    client.guard.publish(text)
    assert [served(client, key) for key in ("acme", "New.Co", "beta", "kept")] == [3, 4, 1, 2]
    assert client.guard.buckets("api").peek("New.Co", 4).retry_after == 86400
    client.guard.publish('[[rules]]\nname = "api"\nper_key = false')
    assert client.guard.buckets("api").peek("kept", 2).retry_after is None


def test_ten_thousand_entries_can_be_published(serve):
    client = serve(api())
    lines = "".join(f'{number:032x} = "{number % 5}/day"\n' for number in range(10_000))
    assert client.guard.publish(f'[[rules]]\nname = "api"\n[rules.per_key]\n{lines}')
    assert [served(client, f"{number:032x}") for number in (3, 9_999, 10_000)] == [3, 4, 1]


def test_keys_in_the_code_are_in_no_repr_and_not_in_the_state_file(make_guard):
    guard = make_guard(api(per_key={SECRET: "9/day"}), clock=None)
    manifest = zlib.decompress(guard._parts.publisher.control.read_manifest()[1]).decode()
    assert "9/day" in manifest
    assert SECRET not in manifest + repr(guard.rules)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_key": {"a": "1/day", SECRET: "5/minuet"}}, 'entry 2: rate "5/minuet": unknown unit'),
        ({"per_key": {"5/minute": SECRET}}, "entry 1: rate: write a rate"),
        ({"per_key": {SECRET: {"b": "1/day"}}}, "put a key that has dots in quotes"),
        ({"per_key": {SECRET: "1/day"}, "key": "ip"}, "entry 1: a client's address is like"),
        ({"per_key": {SECRET: "1/day"}, "key": "global"}, '"global" does not'),
        (
            {"per_key": {SECRET: "1/day"}, "key": ["ip", "query:a"]},
            "one key for each of ip, query:a",
        ),
        ({"per_key": {SECRET: "1/day"}, "rate": None, "concurrency": 1}, "per_key: needs a rate"),
        ({"per_key": {SECRET: "1/7h"}, "window": "calendar"}, "a calendar window is one"),
        ({"per_key": {" ": "1/day"}}, "its key is empty"),
        ({"per_key": {None: "1/day"}}, "a key must be text"),
        ({"per_key": [SECRET]}, "must be a table of keys and their rates"),
        ({"per_key": dict.fromkeys(range(100_001))}, "at most 100,000 keys"),
    ],
)
def test_bad_entry_is_named_and_its_key_is_not_shown(settings, message):
    with pytest.raises(ConfigError, match=message) as caught:
        api(**settings)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_rate_stands_in_for_the_rules_callable(anywhere):
    client = WSGIClient(anywhere(api(rate=lambda _: "5/month", window="calendar")))
    buckets = client.guard.buckets("api")
    assert served(client, "acme", 2) == 2
    assert buckets.peek("acme", rate="5/month").remaining == 3
    assert buckets.peek("acme", rate=None).allowed
    with pytest.raises(ConfigError, match="a callable gives its rate, so give the key's rate="):
        buckets.peek("acme")
    client.guard.publish('[[rules]]\nname = "api"\nrate = "9/month"')
    assert buckets.peek("acme", rate="5/month").remaining == 7
    client.guard.publish('[[rules]]\nname = "api"\nrate = false\nconcurrency = 1')
    assert client.guard.buckets("api").allow("acme", 99)


def test_buckets_count_no_requests_and_are_not_a_limiters(make_guard):
    guard = make_guard(api(), Rule("all", rate="3/day", key="global"))
    assert [guard.buckets("api").allow("acme") for _ in "ab"] == [True, False]
    assert guard.buckets("all").check().remaining == 2
    assert guard.stats()["rules"]["api"] == {"served": 0, "refused": 0, "shadow": 0}
    assert guard.limiter("api", "1/day").allow("acme")
    with pytest.raises(TypeError, match="only the buckets of a rule take a rate"):
        guard.limiter("api", "1/day").allow("acme", rate="5/day")


def test_mistakes_with_buckets_are_named(make_guard):
    guard = make_guard(api(key="ip"), Rule("slots", concurrency=1))
    with pytest.raises(ConfigError, match='no rule or view limit "apy"; did you mean "api"'):
        guard.buckets("apy")
    with pytest.raises(ConfigError, match="has no rate"):
        guard.buckets("slots")
    with pytest.raises(ValueError, match="a client's address is like") as caught:
        guard.buckets("api").peek(SECRET)
    assert SECRET not in str(caught.value)


def test_buckets_and_calendar_limiters_can_be_pickled():
    with Guard("pickled", [api(per_key={"acme": "3/day"})]) as guard:
        originals = guard.buckets("api"), guard.limiter("quota", "3/year", window="calendar")
        for original, copy in zip(originals, pickle.loads(pickle.dumps(originals)), strict=True):
            copy.charge("acme")
            assert original.peek("acme").remaining == 2
