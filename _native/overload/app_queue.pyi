from collections.abc import Callable
from typing import final

@final
class AppQueue:
    def __init__(self, max_wait: int, pool_waiting: Callable[[], int]) -> None: ...
    def workers(self) -> int: ...
