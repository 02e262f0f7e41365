"""Each limit of docs/reference/limits.md works when it is reached, and is refused just beyond.

Both happen in a process whose memory is capped.
"""

import itertools
import resource
from pathlib import Path

import psutil
import pytest

from pyguard import ConfigError, Guard, Overload, Rule
from pyguard._state.live_config import OVERRIDE, ConfigEntry, update_live_config
from pyguard.clients.requests import GuardedAdapter
from pyguard.testing import FakeClock
from tests.support.clients import ASGIClient, WSGIClient
from tests.support.processes import Worker

HEADROOM = 500_000_000
DAY = 86_400
EIGHT_RATES = ";".join(f"9/{n}h" for n in range(1, 9))
RULE = '[[rules]]\nname = "r"\nrate = "9/s"\n'


def capped(function, *args):
    def run():
        most = psutil.Process().memory_info().vms + HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        return function(*args)

    worker = Worker(run)
    try:
        return worker.result()
    finally:
        worker.kill()


def guard(*rules, **options):
    return Guard("test", **{"rules": rules, "clock": FakeClock(), "max_keys": 10_000, **options})


def rule(**settings):
    return guard(Rule(**{"name": "r", "rate": "9/s", **settings}))


def breaker(**settings):
    return rule(breaker=settings)


def numbered(text, count):
    return [text.format(n) for n in range(count)]


def ranges(count):
    return [f"10.{n >> 15}.{n >> 7 & 255}.{n << 1 & 255}" for n in range(count)]


def names(count):
    made = guard(*[Rule(name, rate="9/s", breaker=True) for name in numbered("r{}", 400)])
    for name in numbered("l{}", count - 800):
        made.limiter(name, "9/s")
    return made


def from_file(text):
    Path("pyguard.toml").write_text(text)
    return Guard.from_file("pyguard.toml", name="test", max_keys=10)


def published(text):
    made = guard()
    made.publish(text)
    return made


def padded_rules(size):
    """They come to this many bytes as JSON."""
    bare = '{"rules": [{"name": "r", "rate": "9/s", "methods": "GET"}]}'
    return RULE + f'methods = "GET{" " * (size - len(bare))}"'


def forced(duration):
    made = guard()
    made.breaker("b").force("open", duration)
    return made


def forced_at_once(count):
    """The others are of breakers that only other workers have named."""
    made, entry = guard(), ConfigEntry({"state": "open", "until": None})
    others = dict.fromkeys(numbered(OVERRIDE + "b{}", count - 1), entry)
    update_live_config(made._parts.publisher.control, lambda _: others)
    made.breaker("b").force("open")
    return made


def overload(max_wait=1, **settings):
    return guard(overload=Overload(max_wait, sampler=lambda: (0, 0), **settings))


def outbound(**settings):
    made = guard()
    GuardedAdapter(made, **settings)
    return made


# What makes a guard from a number; the limit; the number just beyond; a part of the refusal.
LIMITS = {
    "rules": (lambda n: guard(*[Rule(f"r{i}", rate="9/s") for i in range(n)]), 1000, 1001, "1,000"),
    "names together": (names, 1000, 1001, "at most 1,000 rules, limiters and breakers"),
    "name": (lambda n: rule(name="\1" * n, rate=EIGHT_RATES), 200, 201, "200 bytes"),
    "key's name": (lambda n: rule(key="header:" + "a" * n), 200, 201, "200 bytes"),
    "fewest keys": (lambda n: guard(Rule("r", rate="9/s"), max_keys=n), 1, 0, "from 1"),
    "most keys": (lambda n: guard(max_keys=n, enabled=False), 10**8, 10**8 + 1, "100,000,000"),
    "hops": (lambda n: guard(trusted_proxies=n), 32, 33, "0 to 32"),
    "trusted ranges": (lambda n: guard(trusted_proxies=ranges(n)), 100_000, 100_001, "100,000"),
    "exemptions": (lambda n: guard(exempt=numbered("/up/{}", n)), 100_000, 100_001, "100,000"),
    "paths": (lambda n: rule(path=numbered("/<a{}>/*", n)), 1000, 1001, "at most 1,000"),
    "methods": (lambda n: rule(methods=" ".join(numbered("M{}", n))), 1000, 1001, "at most 1,000"),
    "keys": (lambda n: rule(key=numbered("query:k{}", n)), 1000, 1001, "at most 1,000"),
    "ignore": (lambda n: breaker(ignore=[OSError] * n), 1000, 1001, "at most 1,000"),
    "ipv6_prefix": (lambda n: guard(ipv6_prefix=n), 128, 129, "1 to 128"),
    "rates": (lambda n: rule(rate=";".join(numbered("9/1{}s", n))), 8, 9, "at most 8"),
    "rate's text": (lambda n: rule(rate="9/s".ljust(n)), 500, 501, "500 characters"),
    "count": (lambda n: rule(rate=f"{n}/1000000s"), 10**14, 10**14 + 1, "100,000,000,000,000"),
    "burst": (lambda n: rule(rate="1/us", burst=n), 10**14, 10**14 + 1, "100,000,000,000,000"),
    "cost": (lambda n: rule(cost=n, shadow=True), 10**14, 10**14 + 1, "100,000,000,000,000"),
    **{
        name: (lambda n, name=name: rule(wait=1, **{name: n}), 10**14, 10**14 + 1, "100,000,000")
        for name in ("concurrency", "concurrency_per_key", "queue")
    },
    "shortest period": (lambda n: rule(rate=f"1/{n}us"), 1, 0.999, "a microsecond"),
    "longest period": (lambda n: rule(rate=f"1/{n}s"), 3650 * DAY, 3650 * DAY + 1, "ten years"),
    "time to fill": (lambda n: rule(rate="1/day", burst=n), 50 * 365, 50 * 365 + 1, "50 years"),
    "wait": (lambda n: rule(wait=n), DAY, DAY + 0.001, "86,400 seconds"),
    "segments": (lambda n: rule(path="/a" * n), 64, 65, "64 segments"),
    "pattern's text": (lambda n: rule(path="/".ljust(n, "a")), 2000, 2001, "2000 characters"),
    "shortest max_wait": (overload, 0.001, 0.000999, "0.001 to 600"),
    "longest max_wait": (overload, 600, 600.001, "0.001 to 600"),
    "cpu": (lambda n: overload(cpu=n), 0.01, 0.00999, "0.01 to 1"),
    "memory": (lambda n: overload(memory=n), 1, 1.001, "0.01 to 1"),
    "decay": (lambda n: overload(decay=n), 0.5, 0.501, "0.1 to 0.5"),
    "floor": (lambda n: overload(floor=n), 0.001, 0.000999, "0.001 to 1"),
    "redis_timeout": (lambda n: guard(redis_timeout=n), 60, 60.001, "0.001 to 60"),
    "file": (lambda n: from_file(RULE.ljust(n, "#")), 10**6, 10**6 + 1, "1,000,000 bytes"),
    "published text": (lambda n: published(RULE.ljust(n, "#")), 10**6, 10**6 + 1, "1,000,000"),
    "published rules": (lambda n: published(padded_rules(n)), 999_000, 999_001, "999,000"),
    "nesting": (lambda n: published(f"exempt = {'[' * (n - 1)}{']' * (n - 1)}"), 16, 17, "deeply"),
    "dotted parts": (lambda n: published("#" + ".".join("a" * n)), 64, 65, "over 64 parts"),
    "bits": (lambda n: published(f"max_keys = {2**n - 1}"), 64, 65, "over 64 bits"),
    "published breakers": (
        lambda n: published("\n".join(numbered("[breakers.b{}]", n))),
        *(1000, 1001, "at most 1,000"),
    ),
    "forced breakers": (forced_at_once, 1000, 1001, "at most 1,000 breakers"),
    "override": (forced, 3650 * DAY, 3650 * DAY + 1, "315,360,000 seconds"),
    "shortest window": (lambda n: breaker(window=n), 0.01, 0.00999, "from 0.01"),
    **{
        name: (lambda n, name=name: breaker(**{name: n}), most, most + 1, f"{most:,}")
        for most, settings in [
            (30 * DAY, ["window", "recovery", "slow"]),
            (10**6, ["probes", "successes"]),
            (10**14, ["min_calls", "quorum"]),
        ]
        for name in settings
    },
    "retries": (lambda n: outbound(retries=n), 10, 11, "0 to 10"),
    "shortest timeout": (lambda n: outbound(timeout=n), 0.001, 0.000999, "from 0.001"),
    **{
        name: (lambda n, name=name: outbound(**{name: n}), DAY, DAY + 1, "86,400 seconds")
        for name in ("timeout", "backoff", "max_pause")
    },
}


@pytest.mark.parametrize("limit", LIMITS)
def test_limit_can_be_reached_and_not_passed(limit, tmp_path, monkeypatch):
    make, most, beyond, message = LIMITS[limit]
    monkeypatch.chdir(tmp_path)

    def try_both():
        with make(most) as made:
            assert WSGIClient(made).get("/a" * 64).status == 200
            made.stats()
        with pytest.raises(ConfigError, match=message):
            make(beyond)

    capped(try_both)


FAR_BEYOND = {
    "endless rules": lambda: guard(rules=itertools.repeat(Rule("r", rate="9/s"))),
    "endless exemptions": lambda: guard(exempt=itertools.repeat("/up")),
    "endless file": lambda: Guard.from_file("/dev/zero"),
    "dotted name": lambda: published("a." * 400_000 + "a = 1"),
    "dotted name in quotes": lambda: published("""'a' . "\\"".""" * 80_000 + "a = 1"),
    "dotted table": lambda: published("[" + "a." * 400_000 + "a]"),
    "lists in lists": lambda: published("a = " + "[" * 900_000),
    "digits": lambda: published(RULE + "cost = " + "9" * 900_000),
}


@pytest.mark.parametrize("case", FAR_BEYOND)
def test_what_would_take_all_memory_is_refused(case):
    def attempt():
        with pytest.raises(ConfigError) as caught:
            FAR_BEYOND[case]()
        return str(caught.value)

    assert len(capped(attempt)) < 500


def test_more_keys_than_memory_holds_leave_nothing_in_the_way():
    def start():
        with pytest.raises(ConfigError, match=r"no memory for .* lower max_keys"):
            Guard("test", max_keys=10**8)
        return Guard("test", max_keys=1000).limiter("l", "1/day").allow()

    assert capped(start)


def test_most_rules_that_one_request_can_match_are_counted_exactly():
    settings = {"rate": EIGHT_RATES, "key": "query:k", "concurrency_per_key": 1, "concurrency": 1}

    def serve():
        rules = [Rule(name, **settings) for name in numbered("r{}", 1000)]
        client = WSGIClient(guard(*rules, max_keys=100_000))
        return client.statuses(10, "/?k=first&k=last")

    assert capped(serve) == [200] * 9 + [429]


def test_callable_can_go_through_a_megabyte_of_headers():
    def serve():
        seen = []
        client = ASGIClient(guard(exempt=[lambda request: seen.append(dict(request.headers))]))
        client.get(headers=[(name, name) for name in numbered("h{}", 100_000)])
        return len(seen[0]), seen[0]["h99999"]

    assert capped(serve) == (100_001, "h99999")


HUGE = {
    "path": {"target": "/a/.." * 200_000},
    "param": {"target": "/" + "0" * 10**6},
    "query": {"target": "/a?" + "k=%41&" * 100_000},
    "header": {"headers": {"K": "a" * 10**6}},
    "cookies": {"headers": {"Cookie": 'k="a";' * 150_000}},
    "escapes in a cookie": {"headers": {"Cookie": 'k="' + '\\"' * 200_000 + '"'}},
    "spaces in a cookie": {"headers": {"Cookie": 'k="a"' + " " * 10**6 + "b"}},
    "hops": {"headers": {"X-Forwarded-For": "10.0.0.1," * 100_000}},
    "stamp": {"headers": {"X-Request-Start": "1" * 10**6}},
}


@pytest.mark.parametrize("part", HUGE)
def test_huge_request_is_limited_like_any_other(part):
    keys = ["ip", "header:K", "query:k", "cookie:k", "param:k"]

    def serve():
        limit = Rule("r", path="/<k>/*", rate="1/day", key=keys, max_wait=1)
        client = WSGIClient(guard(limit, trusted_proxies=["10.0.0.0/8"], exempt=["/up/*"]))
        return client.statuses(2, **{"target": "/a", "peer": "10.0.0.1", **HUGE[part]})

    assert capped(serve) == [200, 429]
