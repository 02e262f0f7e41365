from collections.abc import Callable
from typing import final

from pyguard._native.shm.host import Attachment

@final
class LoopTurns:
    run: Callable[[], object] | None
    def __init__(
        self,
        start: Callable[[LoopTurns], object],
        runs_in_order: bool,
        fake_clock: Attachment | None = None,
    ) -> None: ...
    def tick(self) -> float | None: ...
