from collections.abc import Callable
from typing import final

from pyguard._native.rate import Rate
from pyguard._native.records import Record
from pyguard._native.request import Request

@final
class Plan:
    def __init__(self, rates: tuple[Rate, ...]) -> None: ...

@final
class Plans:
    def __init__(
        self,
        record: Record,
        find: Callable[[Request], Plan | None],
        build: Callable[[tuple[tuple[int, int], ...]], tuple[Rate, ...] | None],
    ) -> None: ...
