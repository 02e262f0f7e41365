"""The guard: a service's rules, limiters and breakers, and the host memory under them."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

from pyguard._native.address import Networks
from pyguard._native.gate import Gate
from pyguard._native.host import Attachment
from pyguard._native.ledger import Ledger
from pyguard._native.records import MAX_NAMES, Record
from pyguard._native.refusals import Refused
from pyguard._native.request import Proxies, Request
from pyguard.breaker import Breaker
from pyguard.compiler import compile_rule, predicate
from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.guard import parse_guard
from pyguard.config.rates import parse_rates
from pyguard.config.rule import Rule, parse_on_outage
from pyguard.limiter import Limiter
from pyguard.logs import logger
from pyguard.state.file import open_host, private_host
from pyguard.testing import FakeClock


class Guard:
    """Protects one service. Guards with the same name and ``state_dir`` share their state.

        guard = Guard("scan-api", rules=[Rule("address", rate="500/second")], exempt=["/healthz"])
        app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)

    Raises ``ConfigError`` for a bad setting or an unusable state directory.
    """

    def __init__(
        self,
        name: str,
        rules: Iterable[Rule] = (),
        *,
        exempt: object = (),
        trusted_proxies: object = None,
        ipv6_prefix: int = 64,
        redis: object = None,
        redis_timeout: Duration = 0.1,
        state_dir: str | os.PathLike[str] | None = None,
        max_keys: int = 500_000,
        headers: str = "ietf",
        on_refusal: Callable[[Request, Refused], object] | None = None,
        enabled: bool = True,
        clock: FakeClock | None = None,
        **unknown: object,
    ) -> None:
        self._settings = parse_guard(
            name,
            rules=rules,
            exempt=exempt,
            trusted_proxies=trusted_proxies,
            ipv6_prefix=ipv6_prefix,
            redis=redis,
            redis_timeout=redis_timeout,
            state_dir=state_dir,
            max_keys=max_keys,
            headers=headers,
            on_refusal=on_refusal,
            enabled=enabled,
            clock=clock,
            **unknown,
        )
        self._records: dict[tuple[str, str], Record] = {}
        self._breakers: dict[str, Breaker] = {}
        self._attachment = self._attach()
        self._ledger = self._open_ledger()
        self._gate = self._build_gate()

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self._settings.rules

    @property
    def enabled(self) -> bool:
        return self._attachment.enabled

    def limiter(
        self, name: str, rate: str, burst: int | None = None, *, on_outage: str | None = None
    ) -> Limiter:
        """A rate limit for use outside a request. Limiters of one name share their buckets.

        sms = guard.limiter("sms", "5/hour")
        sms.allow(phone_number)
        """
        owner = f"limiter {show(name)}"
        name = read(owner, "name", name, values.name)
        read(owner, "burst", burst, values.optional(values.whole(1)))
        rates = read(owner, "rate", rate, lambda text: parse_rates(text, name, burst))
        on_outage = read(owner, "on_outage", on_outage, parse_on_outage)
        return Limiter(self._record("limiter", name), self._ledger, rates, on_outage)

    def breaker(self, name: str, **settings: Unpack[BreakerOptions]) -> Breaker:
        """The breaker of this name. Give its settings once; elsewhere the name is enough.

            @guard.breaker("engine", concurrency=2)
            def ask_engine(sample): ...

        By default it opens when over half of at least 20 calls in 10 s have failed, stays open
        for 5 s, and closes once 2 probes have succeeded.
        """
        owner = f"breaker {show(name)}"
        return self._breaker(read(owner, "name", name, values.name), parse_breaker(owner, settings))

    def stats(self) -> dict[str, Any]:
        """The host's counters and its breakers' states, as plain data."""
        host = self._attachment.host
        found: dict[str, Any] = {"rules": {}, "limiters": {}, "breakers": {}}
        for (kind, name), record in list(self._records.items()):
            served, refused, shadowed, failed = record.counts()
            entry: dict[str, object] = {"served": served, "refused": refused}
            if kind == "rule":
                entry["shadow"] = shadowed
            elif kind == "breaker":
                entry |= {"failed": failed, "state": self._breaker(name, {}).state.value}
            found[kind + "s"][name] = entry
        found |= self._ledger.stats()
        return found | {"keys": {"max_keys": host.max_keys, "evictions": host.evictions}}

    def close(self) -> None:
        """Let go of host memory, which stays for others. A closed guard refuses nothing."""
        self._ledger.close()
        self._attachment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Guard {self.name!r}>"

    def _attach(self) -> Attachment:
        settings = self._settings
        injected = settings.clock._memory if settings.clock else None
        if not settings.enabled:
            host = private_host(1)
        elif injected and settings.state_dir is None:
            host = private_host(settings.max_keys)
        else:
            now = injected[0] if injected else None
            host = open_host(settings.name, settings.state_dir, settings.max_keys, now)
        return Attachment(
            host, settings.clock._buffer if settings.clock else None, settings.enabled
        )

    def _open_ledger(self) -> Ledger:
        settings = self._settings
        if settings.redis is None or not settings.enabled:
            return Ledger(self._attachment)
        from pyguard.fleet.redis.ledger import RedisLedger

        return RedisLedger(self._attachment, self.name, settings.redis, settings.redis_timeout)

    def _record(self, kind: str, name: str) -> Record:
        if (kind, name) not in self._records:
            if len(self._records) >= MAX_NAMES:
                raise ConfigError(
                    f"{kind} {show(name)}: a guard has at most {MAX_NAMES:,} rules, limiters and "
                    "breakers; tell clients apart by key, not by name"
                )
            self._records[kind, name] = Record(self._attachment, kind, name)
        return self._records[kind, name]

    def _breaker(self, name: str, given: dict[str, Any]) -> Breaker:
        if name not in self._breakers:
            self._breakers.setdefault(name, Breaker(self._record("breaker", name)))
        self._breakers[name]._adopt(given)
        return self._breakers[name]

    def _build_gate(self) -> Gate:
        settings = self._settings
        trust, exempt = settings.trusted_proxies, settings.exempt
        compiled = []
        for rule in settings.rules:
            given = rule._parsed.breaker
            breaker = None if given is None else self._breaker(rule.name, given)
            compiled.append(compile_rule(rule, self._record("rule", rule.name), breaker))
        return Gate(
            self._ledger,
            Proxies(
                Networks(trust.ranges), trust.unix, trust.hops, settings.ipv6_prefix, _warn_of_proxy
            ),
            rules=compiled,
            headers=settings.headers,
            exempt_paths=exempt.paths,
            exempt_networks=Networks(exempt.ranges),
            exempt_tests=[
                predicate(test, "exempt", False, "the request is not exempt")
                for test in exempt.tests
            ],
        )


def _warn_of_proxy() -> None:
    logger().warning(
        "A private peer sent forwarding headers, which are ignored because trusted_proxies is not "
        "set. If it is your proxy, all clients now count as one: list it in trusted_proxies."
    )
