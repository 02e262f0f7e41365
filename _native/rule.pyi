from collections.abc import Callable, Iterable
from typing import final

from pyguard._native.breaker import Machine
from pyguard._native.governor import Governor
from pyguard._native.keys import KeyPart
from pyguard._native.plans import Plans
from pyguard._native.rate import Rate
from pyguard._native.records import Record
from pyguard._native.request import Request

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
        governor: Governor | None,
        wait: int,
        queue: int | None,
        breaker: Machine | None,
        shadow: bool,
        on_outage: str,
        adaptive: bool,
        is_global: bool,
        priority: str | None,
        max_wait: int,
    ) -> None: ...
