from collections.abc import Callable, Iterable, Mapping
from typing import final

from pyguard._native.breaker.state_machine import StateMachine
from pyguard._native.http.key_lists import KeyLists
from pyguard._native.http.keys import KeyPart
from pyguard._native.http.request import Request
from pyguard._native.overload.adaptive_limit import AdaptiveLimit
from pyguard._native.ratelimit.plans import Plans
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.shm.records import Record

def count_error(record: Record) -> None: ...

@final
class CompiledRule:
    def __init__(
        self,
        record: Record,
        *,
        patterns: Iterable[object],
        methods: Iterable[str],
        when: Callable[[Request], bool] | None,
        key: Iterable[KeyPart],
        rates: tuple[Rate, ...] | Plans,
        cost: float | Callable[[Request], float],
        charge_when: Callable[[int], bool] | None,
        concurrency: int,
        concurrency_per_key: int,
        adaptive_limit: AdaptiveLimit | None,
        wait: int,
        queue: int | None,
        breaker: StateMachine | None,
        shadow: bool,
        on_outage: str,
        exact: bool,
        adaptive: bool,
        priority: str | Callable[[Request], int] | None,
        max_wait: int,
        per_key: Mapping[int, tuple[Rate, ...]],
        ban: int,
        ban_after: int,
        headers: bool,
        deadline: int,
        lists: KeyLists,
    ) -> None: ...
