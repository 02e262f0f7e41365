"""The keywords that a view's limit takes, for type checkers. ``Rule`` validates their values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import tzinfo
from typing import Any, Literal, TypedDict

from pyguard._native.http.request import Request
from pyguard.config.breaker import BreakerOptions
from pyguard.config.durations import Duration
from pyguard.config.keys import KeySetting
from pyguard.config.rule import OnOutage, Rates, Window


class ViewSettings(TypedDict, total=False):
    """A rule's settings, but for ``rate``, which comes first, and those of shedding."""

    name: str | None
    path: str | Sequence[str] | None
    methods: str | Collection[str] | None
    when: Callable[[Request], object] | None
    burst: int | None
    window: Window
    timezone: str | tzinfo | None
    key: KeySetting | Sequence[KeySetting]
    per_key: Mapping[Any, Rates | Literal[False]] | None
    cost: float | Callable[[Request], float]
    charge_when: Callable[[int], object] | None
    ban: Duration | None
    ban_after: int
    concurrency: int | Literal["auto"] | None
    concurrency_per_key: int | None
    wait: Duration | None
    queue: int | None
    breaker: bool | BreakerOptions | None
    headers: bool
    show_keys: bool
    adaptive: bool
    shadow: bool
    on_outage: OnOutage | None
    exact: bool
