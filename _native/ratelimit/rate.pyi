from typing import final

MAX_RATES: int
MAX_WAIT: int
MAX_COUNT: int

@final
class Rate:
    def __init__(self, count: int, period: int, burst: int, label: bytes) -> None: ...
    @property
    def label(self) -> bytes: ...
