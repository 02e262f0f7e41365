"""Compiles settings into the gate and its rules, and wraps users' callables so they never raise."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

from pyguard._native.base.keyhash import normalize_key
from pyguard._native.gate.gate import Gate
from pyguard._native.gate.rule import CompiledRule, count_error
from pyguard._native.http.address import Networks
from pyguard._native.http.key_lists import KeyLists
from pyguard._native.http.keys import KeyPart
from pyguard._native.http.request import Proxies, Request
from pyguard._native.overload.adaptive_limit import AdaptiveLimit
from pyguard._native.overload.server_queue import ServerQueue
from pyguard._native.overload.shedding import PRIORITIES, Shedder
from pyguard._native.ratelimit.plans import Plan, Plans
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.records import Record
from pyguard._overload.pools import pool_waiting
from pyguard._overload.servers import QueueFinder
from pyguard._rules.given_keys import rates_by_hash
from pyguard._rules.key_forms import normalizer
from pyguard._rules.proxies import build_proxies
from pyguard._runtime.logs import BadResult, catch_errors, fields, logger
from pyguard.breaker import Breaker
from pyguard.config import values
from pyguard.config.guard import GuardSettings
from pyguard.config.keys import Key
from pyguard.config.overload import Overload
from pyguard.config.rates import make_rates, parse_plan
from pyguard.config.rule import Rule, parse_priority, unused_key_warning

T = TypeVar("T")

_NO_SIGNAL = (
    "This server does not say how long a request has queued, so none is shed for that. Have a "
    "trusted proxy set X-Request-Start, or serve with gunicorn, uWSGI, waitress, granian or ASGI."
)
_EFFECTS = {  # what happens when each callable fails, for the log
    "when": "the rule applies",
    "rate": "the key's last rate applies, or else the lowest that the rule has given",
    "key": "the client's address is used instead",
    "cost": "the request costs 1",
    "charge_when": "the charge stays",
    "priority": "the priority is normal",
}


def _as_bool(function: Callable[[Any], object]) -> Callable[[Any], bool]:
    return lambda argument: bool(function(argument))


def _checked(function: Callable[[Request], object], parse: Callable[[Any], Any]) -> Any:
    def call(request: Request) -> Any:
        value = function(request)
        try:
            return parse(value)
        except (ValueError, TypeError) as error:
            raise BadResult(f"returned a bad {type(value).__name__}: {error}") from None

    return call


def _catching(
    owner: Rule | Overload,
    record: Record | None,
    setting: str,
    function: Callable[..., T],
    instead: T,
) -> Callable[..., T]:
    what, count = f"{owner._owner}: {setting}", record and partial(count_error, record)
    return catch_errors(function, what, instead, _EFFECTS[setting], count)


def _test(rule: Rule, record: Record, setting: str) -> Callable[..., bool] | None:
    if (function := getattr(rule, setting)) is None:
        return None
    return _catching(rule, record, setting, _as_bool(function), True)


def _key_part(owner: Rule | Overload, record: Record | None, key: Key) -> KeyPart:
    if key.function is None:
        return KeyPart(key.source, key.name, normalizer(key.source))
    find = _checked(key.function, values.optional(normalize_key))
    return KeyPart(key.source, "", _catching(owner, record, "key", find, None))


def _rates(rule: Rule, record: Record) -> tuple[Rate, ...] | Plans:
    if not callable(rule.rate):
        return rule._parsed.rates

    @lru_cache(1024)
    def parse(text: object) -> Plan:
        return Plan(parse_plan(text, rule.name, rule.burst, rule._parsed.zone))

    @lru_cache(1024)
    def build(pairs: tuple[tuple[int, int], ...]) -> tuple[Rate, ...] | None:
        try:
            return make_rates(pairs, rule.name, rule.burst, rule._parsed.zone)
        except ValueError:  # the plan was stored when the rule had another burst or window
            return None

    return Plans(record, _catching(rule, record, "rate", _checked(rule.rate, parse), None), build)


def _cost(rule: Rule, record: Record) -> float | Callable[[Request], float]:
    if not callable(rule.cost):
        return values.cost(rule.cost)
    return _catching(rule, record, "cost", _checked(rule.cost, values.cost), 1.0)


def _priority(rule: Rule, record: Record) -> str | Callable[[Request], int] | None:
    if not callable(priority := rule._parsed.priority):
        return priority
    find = _checked(priority, lambda value: PRIORITIES[parse_priority(value) or "normal"])
    return _catching(rule, record, "priority", find, PRIORITIES["normal"])


def on_outage_of(rule: Rule) -> str:
    return rule._parsed.on_outage or ("share" if rule._parsed.is_global else "local")


def _key_lists(rule: Rule, record: Record, key: list[KeyPart]) -> KeyLists:
    attachment = record.attachment
    is_keyed = (rule.rate is not None or rule.concurrency_per_key) and not rule._parsed.is_global
    secret = None if attachment.prefix else attachment.fleet_secret  # Redis's hashes will do
    return KeyLists(attachment, record, key if is_keyed else (), rule.show_keys, secret)


def compile_rule(
    rule: Rule,
    record: Record,
    proxies: Proxies,
    breaker: Breaker | None,
    adaptive_limit: AdaptiveLimit | None,
) -> CompiledRule:
    parsed = rule._parsed
    if warning := unused_key_warning(rule):
        logger().warning("%s", warning, extra=fields("rules.unused_key", rule=rule.name))
    key = [_key_part(rule, record, part) for part in parsed.key]
    return CompiledRule(
        record,
        patterns=parsed.patterns,
        methods=parsed.methods,
        when=_test(rule, record, "when"),
        key=key,
        lists=_key_lists(rule, record, key),
        rates=_rates(rule, record),
        per_key=rates_by_hash(rule, record, proxies),
        ban=parsed.ban,
        ban_after=rule.ban_after,
        headers=rule.headers,
        cost=_cost(rule, record),
        charge_when=_test(rule, record, "charge_when"),
        concurrency=rule.concurrency if isinstance(rule.concurrency, int) else 0,
        concurrency_per_key=rule.concurrency_per_key or 0,
        adaptive_limit=adaptive_limit,
        wait=parsed.wait,
        queue=rule.queue,
        breaker=breaker,
        shadow=rule.shadow,
        adaptive=rule.adaptive,
        priority=_priority(rule, record),
        max_wait=parsed.max_wait,
        deadline=parsed.deadline,
        on_outage=on_outage_of(rule),
        exact=rule.exact,
    )


def _shedder(overload: Overload, store: Store) -> Shedder:
    key = [_key_part(overload, None, each) for each in overload._key]
    warn = cache(lambda: logger().warning(_NO_SIGNAL, extra=fields("overload.no_signal")))
    # It reads private attributes of servers, which another version may lack.
    find_queue = catch_errors(
        QueueFinder(), "overload: the search for the server's queue", ServerQueue(), "none is seen"
    )
    return Shedder(store.attachment, overload._parsed, key, find_queue, pool_waiting, warn)


def build_gate(settings: GuardSettings, store: Store) -> Gate:
    """Build a gate with no rules. The registry installs them."""
    exempt = settings.exempt
    return Gate(
        store,
        build_proxies(settings, store.attachment.now),
        _shedder(settings.overload or Overload(None), store),
        headers=settings.headers,
        exempt_paths=exempt.paths,
        exempt_networks=Networks(exempt.ranges),
        exempt_tests=[
            catch_errors(_as_bool(test), "exempt", False, "the request is not exempt")
            for test in exempt.tests
        ],
    )
