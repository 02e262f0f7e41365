from collections.abc import Callable
from typing import Any, final

from pyguard._native.ratelimit.rate import Rate
from pyguard._native.shm.records import Record

@final
class Plan:
    def __init__(self, rates: tuple[Rate, ...]) -> None: ...

@final
class Plans:
    def __init__(
        self,
        record: Record,
        find: Callable[[Any], Plan | None],
        build: Callable[[tuple[tuple[int, int], ...]], tuple[Rate, ...] | None],
    ) -> None: ...
