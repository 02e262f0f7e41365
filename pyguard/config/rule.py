"""A rule's settings."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import tzinfo
from typing import Any, Literal, NamedTuple, NoReturn

from pyguard._native.http.request import Request
from pyguard._native.overload.shedding import PRIORITIES
from pyguard._native.ratelimit.charges import ON_OUTAGE
from pyguard._native.ratelimit.rate import MAX_BAN, MAX_WAIT, Rate
from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.calendars import read_zone
from pyguard.config.durations import DAY, MILLISECOND, SECOND, Duration, duration
from pyguard.config.errors import SECRET, ConfigError, show
from pyguard.config.frozen import Frozen, rejects_unknown_settings
from pyguard.config.keys import TOKEN, Key, KeySetting, parse_parts
from pyguard.config.overload import parse_max_wait
from pyguard.config.patterns import Pattern, parse_pattern
from pyguard.config.per_key import PerKey, parse_per_key
from pyguard.config.rates import parse_plan, parse_rates

Rates = str | tuple[int, float] | None  # a pair is a count and seconds
RateSetting = Rates | Callable[[Request], Rates]
Priority = Literal["low", "normal", "high"]
OnOutage = Literal["local", "share", "deny"]
Window = Literal["rolling", "calendar"]

NEED_A_RATE = (
    *("burst", "window", "timezone", "per_key", "cost", "charge_when"),
    *("ban", "ban_after", "on_outage", "exact", "adaptive"),
)
_MAX_BAN_AFTER = 1000  # a key takes an entry of the table for each

parse_wait = duration(0, MAX_WAIT)
parse_priority = values.optional(values.one_of(PRIORITIES))
parse_on_outage = values.optional(values.one_of(ON_OUTAGE))


class Parsed(NamedTuple):
    """The parsed form of a rule's settings. Durations are in nanoseconds."""

    patterns: tuple[Pattern, ...]
    methods: frozenset[str]
    rates: tuple[Rate, ...]
    zone: tzinfo | None  # None unless the window is a calendar's
    per_key: PerKey
    ban: int
    key: tuple[Key, ...]
    wait: int
    breaker: dict[str, Any] | None
    on_outage: str | None
    priority: str | Callable[[Request], object] | None
    max_wait: int
    deadline: int

    @property
    def is_global(self) -> bool:
        return not self.key


@rejects_unknown_settings
@dataclass(frozen=True, eq=False, repr=False)
class Rule(Frozen):
    """A limit on the requests that it matches. Every rule that matches applies.

        Rule("login", path="/login", methods="POST", rate="5/minute",
             charge_when=lambda status: status == 401)

    By default it matches every request, counts each client address apart, takes one token and
    never waits. It needs at least one of ``rate``, ``concurrency``, ``concurrency_per_key``,
    ``breaker``, ``priority``, ``max_wait`` and ``deadline``. A bad setting raises ``ConfigError``.
    """

    name: str
    _: KW_ONLY
    path: str | Sequence[str] | None = None
    methods: str | Collection[str] | None = None
    when: Callable[[Request], object] | None = None
    rate: RateSetting = None
    burst: int | None = None
    window: Window = "rolling"
    timezone: str | tzinfo | None = None
    per_key: Mapping[Any, Rates | Literal[False]] | None = None
    key: KeySetting | Sequence[KeySetting] = "ip"
    cost: float | Callable[[Request], float] = 1
    charge_when: Callable[[int], object] | None = None
    ban: Duration | None = None
    ban_after: int = 1
    headers: bool = True
    show_keys: bool = False
    concurrency: int | Literal["auto"] | None = None
    concurrency_per_key: int | None = None
    wait: Duration | None = None
    queue: int | None = None
    breaker: bool | BreakerOptions | None = False
    priority: Priority | Callable[[Request], Priority | None] | None = None
    max_wait: Duration | None = None
    deadline: Duration | None = None
    adaptive: bool = False
    shadow: bool = False
    on_outage: OnOutage | None = None
    exact: bool = True
    _parsed: Parsed = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.per_key, Mapping):  # a later change to it would apply only in part
            object.__setattr__(self, "per_key", dict(self.per_key))
        object.__setattr__(self, "_parsed", self._parse())
        self._check_together()

    def _parse(self) -> Parsed:
        self._read("name", values.name)
        self._read("when", values.optional(values.function("request")))
        self._read("burst", values.optional(values.integer(1)))
        self._read("cost", values.function("request") if callable(self.cost) else values.fixed_cost)
        self._read("charge_when", values.optional(values.function("status")))
        self._read("concurrency", values.optional(_concurrency))
        self._read("concurrency_per_key", values.optional(values.integer(1)))
        self._read("queue", values.optional(values.integer(0)))
        self._read("adaptive", values.flag)
        self._read("shadow", values.flag)
        self._read("exact", values.flag)
        self._read("headers", values.flag)
        self._read("show_keys", values.flag)
        self._read("ban_after", values.integer(1, _MAX_BAN_AFTER))
        zone = read_zone(self._owner, self.window, self.timezone, self.burst)
        key = self._read("key", parse_parts)

        def plan(text: object) -> tuple[Rate, ...]:
            return parse_plan(text, self.name, self.burst, zone)

        return Parsed(
            patterns=self._read("path", _patterns),
            methods=self._read("methods", _methods),
            rates=self._read("rate", lambda value: self._rates(value, zone)),
            zone=zone,
            per_key=self._read("per_key", lambda value: parse_per_key(value, key, plan)),
            ban=self._read("ban", values.optional(duration(SECOND // 10, MAX_BAN))) or 0,
            key=key,
            wait=self._read("wait", values.optional(parse_wait)) or 0,
            breaker=self._breaker(),
            priority=self._read("priority", _priority),
            max_wait=self._read("max_wait", parse_max_wait) or 0,
            deadline=self._read("deadline", values.optional(duration(MILLISECOND, DAY))) or 0,
            on_outage=self._read("on_outage", parse_on_outage),
        )

    @property
    def _owner(self) -> str:  # type: ignore[override]
        return f"rule {show(self.name)}"

    def _rates(self, value: object, zone: tzinfo | None) -> tuple[Rate, ...]:
        if callable(value):
            values.function("request")(value)
        elif value is not None:
            return parse_rates(value, self.name, self.burst, zone)
        return ()

    def _breaker(self) -> dict[str, Any] | None:
        if not isinstance(self.breaker, Mapping):
            return {} if self._read("breaker", values.optional(_breaker_flag)) else None
        if self.breaker.get("fallback") is not None:
            raise ConfigError(f"{self._owner}: a route's breaker has no fallback; use on_refusal")
        return parse_breaker(f"{self._owner}: breaker", self.breaker)

    def _check_together(self) -> None:
        """Reject combinations of settings in which one would silently do nothing."""
        parsed = self._parsed
        has_slots = self.concurrency or self.concurrency_per_key
        if self.rate is None:
            sheds = parsed.priority or parsed.max_wait or parsed.deadline
            if not (has_slots or sheds) and parsed.breaker is None:
                self._fail("rate", "the rule limits nothing; give a rate, concurrency or breaker")
            for setting in NEED_A_RATE:
                if setting in self._given():
                    self._fail(setting, "needs a rate")
            if parsed.wait and not has_slots:
                self._fail("wait", "needs a rate or concurrency to wait for")
        if parsed.ban and parsed.is_global:
            self._fail("ban", 'with key="global", one client would have everyone banned')
        if self.ban_after != 1 and not parsed.ban:
            self._fail("ban_after", "needs a ban")
        if self.adaptive and parsed.zone:
            self._fail("adaptive", "scales a refill, and a calendar window has none")
        if self.shadow and self.concurrency == "auto":
            self._fail("concurrency", "is found by trying limits, which a shadow rule cannot do")
        if self.queue and not parsed.wait:
            self._fail("queue", "needs a wait")
        for part in parsed.key:
            if part.source == "param" and not (
                parsed.patterns and all(part.name in each.params for each in parsed.patterns)
            ):
                self._fail("key", f"each of the rule's paths must have a <{part.name}>")

    def _fail(self, setting: str, reason: str) -> NoReturn:
        value = "" if setting in SECRET else f" {show(getattr(self, setting))}"
        raise ConfigError(f"{self._owner}: {setting}{value}: {reason}")


def _patterns(value: object) -> tuple[Pattern, ...]:
    return () if value is None else values.one_or_more(parse_pattern)(value)


def _priority(value: object) -> str | Callable[[Request], object] | None:
    return values.function("request")(value) if callable(value) else parse_priority(value)


def _concurrency(value: object) -> object:
    try:
        return value if value == "auto" else values.integer(1)(value)
    except ValueError as error:
        raise ValueError(f'{error}, or "auto"') from None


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
    groups = values.one_or_more(_method_names)(value)
    names = set(values.as_list(name for group in groups for name in group))
    return frozenset(names | {"HEAD"} if "GET" in names else names)  # HEAD runs GET's view


def check_names_differ(rules: Iterable[Rule]) -> None:
    """Reject rules whose names, or rates' labels in headers, are equal when case is ignored."""
    taken: dict[object, Rule] = {}
    for rule in rules:
        for label in {rule.name.lower(), *(rate.label.lower() for rate in rule._parsed.rates)}:
            if label in taken:
                raise ConfigError(f"{rule._owner}: name is taken by {taken[label]._owner}")
            taken[label] = rule


def unused_key_warning(rule: Rule) -> str | None:
    """Return a warning if the rule has a ``key`` that none of its limits uses."""
    is_keyed = "key" in rule._given() and not rule._parsed.is_global
    if not is_keyed or rule.rate is not None or rule.concurrency_per_key:
        return None
    return (
        f"{rule._owner}: key needs a rate or concurrency_per_key; the rule's other settings are "
        "for all clients together"
    )


def check_view_rule(rule: Rule) -> None:
    if complaint := unused_key_warning(rule):
        raise ConfigError(complaint)
    for setting in ("priority", "max_wait", "deadline"):
        if getattr(rule, setting) is not None:
            reason = "shedding comes before the view is known; put it on a Rule with a path"
            rule._fail(setting, reason)


def check_adaptive(rules: Iterable[Rule], *, has_overload: bool) -> None:
    for rule in rules:
        if rule.adaptive and not has_overload:
            rule._fail("adaptive", "needs the guard to have overload=Overload(...)")
