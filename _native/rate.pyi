from typing import final

MAX_RATES: int
MAX_WAIT: int
MAX_COUNT: int

@final
class Rate:
    def __init__(self, count: int, period: int, burst: int, label: bytes) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def label(self) -> bytes: ...
    @property
    def policy(self) -> bytes: ...
