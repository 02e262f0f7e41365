"""The buckets of a rule or a view's limit, for use as a limiter."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from pyguard._native.http.request import Proxies
from pyguard._native.ratelimit.limiter import called_directly
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.ratelimit.reservation import Terms
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.records import Record
from pyguard._rules.compiler import on_outage_of
from pyguard._rules.given_keys import hash_key, rates_by_hash
from pyguard._rules.live_registry import LiveRegistry
from pyguard._state.manifest import with_placeholders
from pyguard.config.errors import ConfigError, read, show, suggest
from pyguard.config.per_key import split_key
from pyguard.config.published import Published, rule_from
from pyguard.config.rates import parse_plan
from pyguard.config.rule import Rule
from pyguard.limiter import Limiter

# Each lists view limits that belong to no guard until one serves their views, as Django's do.
unbound_views: list[Callable[[], Iterable[Rule]]] = []


class KeyedRates:
    """Finds the hash and the rates of a key that a person gives, under one rule."""

    def __init__(self, rule: Rule, record: Record, proxies: Proxies, owner: str = "") -> None:
        self.rule, self._record, self._proxies = rule, record, proxies
        self._owner = owner or rule._owner
        self._per_key = rates_by_hash(rule, record, proxies)
        self._plan = lru_cache(1024)(
            lambda text: parse_plan(text, rule.name, rule.burst, rule._parsed.zone)
        )

    def hash(self, key: object, client: str = "") -> int:
        try:
            parts = split_key(self.rule._parsed.key, key)
        except ValueError as error:
            raise ValueError(f"{self._owner}: {error}") from None
        return hash_key(self.rule, self._record, self._proxies, parts, client)

    def rates(self, digest: int, rate: object) -> tuple[Rate, ...] | None:
        """``rate`` stands in for the rule's callable. None if that is needed, and is ``...``."""
        if digest in self._per_key or not callable(self.rule.rate):
            return self._per_key.get(digest, self.rule._parsed.rates)
        return None if rate is ... else read(self._owner, "rate", rate, self._plan)


def _rule_named(registry: LiveRegistry, name: str) -> Rule | None:
    """The rule or view limit in force. A view that only another process has is in the manifest."""
    for rule in registry.published.rules:
        if rule.name == name:
            return rule
    view = registry.views.get(name)
    if view is None and (table := registry.manifest.read().get("views", {}).get(name)):
        view = rule_from(with_placeholders(table))
    return view and registry.view_in_force(view)


def _bind_views(registry: LiveRegistry, name: str) -> None:
    """Register the unbound view limits of this name, as their first requests would."""
    for rule in [rule for listed in unbound_views for rule in listed() if rule.name == name]:
        registry.check_view(rule)
        registry.add_view_rule(rule)


class _Locator:
    """Follows a rule through published changes. Once it has no rate, nothing is limited."""

    def __init__(self, registry: LiveRegistry, proxies: Proxies, record: Record) -> None:
        self._registry, self._proxies, self._record = registry, proxies, record
        self._latest: tuple[Published | None, KeyedRates | None] = None, None

    def _in_force(self) -> KeyedRates | None:
        (seen, keyed), published = self._latest, self._registry.published
        if published is not seen:
            rule = _rule_named(self._registry, self._record.name)
            if rule is None or rule.rate is None:
                keyed = None
            elif keyed is None or keyed.rule is not rule:
                keyed = KeyedRates(rule, self._record, self._proxies)
            self._latest = published, keyed
        return keyed

    def __call__(self, key: object, rate: object) -> tuple[Terms, int]:
        if (keyed := self._in_force()) is None:
            return Terms((), None, True), 0
        rule, digest = keyed.rule, keyed.hash(key)
        if (rates := keyed.rates(digest, rate)) is None:
            raise ConfigError(f"{rule._owner}: a callable gives its rate, so give the key's rate=")
        ban = 0 if rule.shadow else rule._parsed.ban
        return Terms(rates, on_outage_of(rule), rule.exact, ban, rule.ban_after), digest


@called_directly
class RuleBuckets(Limiter):
    """A limiter over the buckets of a rule or a view's limit. Get one from ``Guard.buckets``."""

    __slots__ = ()

    def __init__(self, name: str, registry: LiveRegistry, store: Store, proxies: Proxies) -> None:
        if all(rule.name != name for rule in registry.in_code):
            _bind_views(registry, name)
        in_code = [rule for rule in registry.in_code if rule.name == name]
        rules = [rule for rule in (_rule_named(registry, name), *in_code) if rule]
        if not rules:
            known = [rule.name for rule in (*registry.published.rules, *registry.in_code)]
            advice = f"; {suggest(name, sorted(set(known))[:50])}" if known else ""
            raise ConfigError(f"there is no rule or view limit {show(name)}{advice}")
        if all(rule.rate is None for rule in rules):
            raise ConfigError(f"rule {show(name)}: has no rate, and so no buckets")
        record = Record(store.attachment, "rule", name)
        super().__init__(record, store, (), None, locate=_Locator(registry, proxies, record))

    def __repr__(self) -> str:
        return f"<Limiter of rule {self.name!r}>"
