from collections.abc import Callable
from typing import final

@final
class QueueEstimator:
    def __init__(
        self, max_wait: float, pool_waiting: Callable[[], int], is_strict: bool
    ) -> None: ...
