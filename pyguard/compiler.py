"""Turns settings into the form that the gate reads, with users' callables made safe to call."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from pyguard._native.address import Networks
from pyguard._native.gate import Gate
from pyguard._native.governor import Governor
from pyguard._native.keyhash import plain_key
from pyguard._native.keys import KeyPart
from pyguard._native.ledger import Ledger
from pyguard._native.rate import Rate
from pyguard._native.records import Record
from pyguard._native.request import Proxies, Request
from pyguard._native.rule import CompiledRule
from pyguard._native.shedding import Shedder
from pyguard.breaker import Breaker
from pyguard.config import values
from pyguard.config.guard import GuardSettings
from pyguard.config.keys import Key
from pyguard.config.rates import parse_rates
from pyguard.config.rule import Rule, idle_key
from pyguard.logs import Unusable, forgiving, logger
from pyguard.proxies import ProxyWatch
from pyguard.spellings import speller

_QUEUE_AGE = {
    "silence": "This server does not say how long a request has queued, so such requests are never "
    "shed. Serve on plain TCP with gunicorn or uWSGI, or have a trusted proxy set X-Request-Start.",
    "skew": "X-Request-Start has made every request of a proxy look old for seconds on end. Its "
    "clock is probably behind; the difference is allowed for.",
}


def _predicate(
    function: Callable[[Any], object], what: str, instead: bool, effect: str
) -> Callable[..., bool]:
    return forgiving(lambda argument: bool(function(argument)), what, instead, effect)


def _checked(function: Callable[[Request], object], parse: Callable[[Any], Any]) -> Any:
    def call(request: Request) -> Any:
        value = function(request)
        try:
            return parse(value)
        except (ValueError, TypeError) as error:
            raise Unusable(f"returned a bad {type(value).__name__}: {error}") from None

    return call


def _key_part(rule: Rule, key: Key) -> KeyPart:
    if key.function is None:
        return KeyPart(key.source, key.name, speller(key.source))
    find = _checked(key.function, values.optional(plain_key))
    effect = "the client's address is used instead"
    return KeyPart(key.source, "", forgiving(find, f"{rule._owner}: key", None, effect))


def _rates(rule: Rule) -> tuple[Rate, ...] | Callable[[Request], tuple[Rate, ...] | None]:
    if not callable(rule.rate):
        return rule._parsed.rates
    parse = lru_cache(1024)(partial(parse_rates, name=rule.name, burst=rule.burst))
    find = _checked(rule.rate, lambda text: () if text is None else parse(text))
    return forgiving(find, f"{rule._owner}: rate", None, "the rule is skipped")


def _cost(rule: Rule) -> float | Callable[[Request], float]:
    if not callable(rule.cost):
        return values.cost(rule.cost)
    find = _checked(rule.cost, values.cost)
    return forgiving(find, f"{rule._owner}: cost", 1.0, "the request costs 1")


def compile_rule(
    rule: Rule, record: Record, breaker: Breaker | None, governor: Governor | None
) -> CompiledRule:
    parsed, owner = rule._parsed, rule._owner
    if complaint := idle_key(rule):
        logger().warning("%s", complaint)
    is_global = all(key.source == "global" for key in parsed.key)
    return CompiledRule(
        record,
        patterns=parsed.patterns,
        methods=parsed.methods,
        when=rule.when and _predicate(rule.when, f"{owner}: when", True, "the rule applies"),
        key=[_key_part(rule, key) for key in parsed.key],
        rates=_rates(rule),
        cost=_cost(rule),
        charge_when=rule.charge_when
        and _predicate(rule.charge_when, f"{owner}: charge_when", True, "the charge stays"),
        concurrency=rule.concurrency if isinstance(rule.concurrency, int) else 0,
        concurrency_per_key=rule.concurrency_per_key or 0,
        governor=governor,
        wait=parsed.wait,
        queue=rule.queue,
        breaker=breaker,
        shadow=rule.shadow,
        adaptive=rule.adaptive,
        is_global=is_global,
        priority=parsed.priority,
        max_wait=parsed.max_wait,
        on_outage=parsed.on_outage or ("share" if is_global else "local"),
    )


def build_gate(settings: GuardSettings, ledger: Ledger) -> Gate:
    """It has no rules yet."""
    trust, exempt = settings.trusted_proxies, settings.exempt
    ranges = Networks(trust.ranges)
    max_wait = settings.overload._parsed if settings.overload else 0
    warn_of_queue_age = cache(lambda topic: logger().warning(_QUEUE_AGE[topic]))
    watch = ProxyWatch(ledger.attachment.now, has_trust=any(trust))
    return Gate(
        ledger,
        Proxies(ranges, trust.unix, trust.hops, settings.ipv6_prefix, watch),
        Shedder(ledger.attachment, max_wait, warn_of_queue_age),
        headers=settings.headers,
        exempt_paths=exempt.paths,
        exempt_networks=Networks(exempt.ranges),
        exempt_tests=[
            _predicate(test, "exempt", False, "the request is not exempt") for test in exempt.tests
        ],
    )
