"""A rule's settings."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NamedTuple, Self, TypeVar

from pyguard._native.rate import MAX_WAIT, Rate
from pyguard._native.request import Request
from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.durations import Duration, duration
from pyguard.config.errors import ConfigError, read, reject_unknown, show
from pyguard.config.keys import TOKEN, Key, parse_key
from pyguard.config.patterns import Pattern, parse_pattern
from pyguard.config.rates import parse_rates

T = TypeVar("T")
KeySetting = str | Callable[[Request], object]

parse_wait = duration(0, MAX_WAIT)


class Parsed(NamedTuple):
    """What a rule's text means."""

    patterns: tuple[Pattern, ...]
    methods: frozenset[str]
    rates: tuple[Rate, ...]
    key: tuple[Key, ...]
    wait: int
    breaker: dict[str, Any] | None


@dataclass(frozen=True)
class Rule:
    """A limit on the requests that it matches. Every rule that matches applies.

        Rule("login", path="/login", methods="POST", rate="5/minute",
             charge_when=lambda status: status == 401)

    By default it matches everything, keys by the client's address, costs 1 and never waits.
    It needs at least one of ``rate``, ``concurrency``, ``concurrency_per_key`` and ``breaker``.
    """

    name: str
    _: KW_ONLY
    path: str | Sequence[str] | None = None
    methods: str | Collection[str] | None = None
    when: Callable[[Request], object] | None = None
    rate: str | Callable[[Request], str | None] | None = None
    burst: int | None = None
    key: KeySetting | Sequence[KeySetting] = "ip"
    cost: float | Callable[[Request], float] = 1
    charge_when: Callable[[int], object] | None = None
    concurrency: int | None = None
    concurrency_per_key: int | None = None
    wait: Duration | None = None
    queue: int | None = None
    breaker: bool | BreakerOptions | None = False
    shadow: bool = False
    _parsed: Parsed = field(init=False, repr=False, compare=False)

    def __new__(cls, name: object = None, *_: object, **settings: object) -> Self:
        reject_unknown(f"rule {show(name)}", settings, [f.name for f in fields(cls) if f.init])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._read("name", values.name)
        self._read("when", values.optional(values.function("request")))
        self._read("burst", values.optional(values.whole(1)))
        self._read("cost", values.function("request") if callable(self.cost) else values.cost)
        self._read("charge_when", values.optional(values.function("status")))
        self._read("concurrency", values.optional(values.whole(1)))
        self._read("concurrency_per_key", values.optional(values.whole(1)))
        self._read("queue", values.optional(values.whole(0)))
        self._read("shadow", values.flag)
        parsed = Parsed(
            patterns=self._read("path", values.optional(values.one_or_more(parse_pattern))) or (),
            methods=self._read("methods", _methods),
            rates=self._read("rate", self._rates),
            key=self._read("key", values.one_or_more(parse_key)),
            wait=self._read("wait", values.optional(parse_wait)) or 0,
            breaker=self._breaker(),
        )
        object.__setattr__(self, "_parsed", parsed)
        self._check_together()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def _owner(self) -> str:
        return f"rule {show(self.name)}"

    def _read(self, setting: str, parse: Callable[[Any], T]) -> T:
        return read(self._owner, setting, getattr(self, setting), parse)

    def _rates(self, value: object) -> tuple[Rate, ...]:
        if callable(value):
            values.function("request")(value)
        elif value is not None:
            return parse_rates(value, self.name, self.burst)
        return ()

    def _breaker(self) -> dict[str, Any] | None:
        if not isinstance(self.breaker, Mapping):
            return {} if self._read("breaker", values.optional(_breaker_flag)) else None
        if self.breaker.get("fallback") is not None:
            raise ConfigError(f"{self._owner}: a route's breaker has no fallback; use on_refusal")
        return parse_breaker(f"{self._owner}: breaker", self.breaker)

    def _check_together(self) -> None:
        """Refuse settings that would silently do nothing."""
        parsed = self._parsed
        has_slots = self.concurrency or self.concurrency_per_key
        if self.rate is None:
            if not has_slots and parsed.breaker is None:
                self._fail("rate", "the rule limits nothing; give a rate, concurrency or breaker")
            for setting, default in (("burst", None), ("cost", 1), ("charge_when", None)):
                if getattr(self, setting) != default:
                    self._fail(setting, "needs a rate")
            if parsed.wait and not has_slots:
                self._fail("wait", "needs a rate or concurrency to wait for")
        if self.queue and not parsed.wait:
            self._fail("queue", "needs a wait")
        for part in parsed.key:
            if part.source == "param" and not (
                parsed.patterns and all(part.name in each.params for each in parsed.patterns)
            ):
                self._fail("key", f"each of the rule's paths must have a <{part.name}>")

    def _fail(self, setting: str, reason: str) -> None:
        raise ConfigError(f"{self._owner}: {setting} {show(getattr(self, setting))}: {reason}")


def _breaker_flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be True, False or a dict of a breaker's settings")
    return value


def _method_names(value: object) -> list[str]:
    names = value.upper().replace(",", " ").split() if isinstance(value, str) else []
    if not names or not all(re.fullmatch(TOKEN, name) and name[0].isalpha() for name in names):
        raise ValueError('must be methods such as "GET" or ["POST", "PUT"]')
    return names


def _methods(value: object) -> frozenset[str]:
    if value is None:
        return frozenset()
    names = {name for group in values.one_or_more(_method_names)(value) for name in group}
    return frozenset(names | {"HEAD"} if "GET" in names else names)  # HEAD runs GET's view
