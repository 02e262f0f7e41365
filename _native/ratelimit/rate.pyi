from collections.abc import Callable
from typing import final

MAX_RATES: int
MAX_WAIT: int
MAX_BAN: int
MAX_COUNT: int

@final
class Calendar:
    def __init__(self, find: Callable[[int], tuple[int, int, int]]) -> None: ...

@final
class Rate:
    def __init__(
        self, count: int, period: int, burst: int, label: bytes, calendar: Calendar | None = None
    ) -> None: ...
    @property
    def label(self) -> bytes: ...
    @property
    def count(self) -> int: ...
    @property
    def period(self) -> int: ...
