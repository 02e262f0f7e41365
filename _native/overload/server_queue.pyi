from collections.abc import Callable
from typing import final

from pyguard._native.overload.loop_turns import LoopTurns
from pyguard._native.shm.host import Attachment

SOME: int

@final
class ServerQueue:
    listener: int
    sees_all: bool
    connections: Callable[[], int] | None
    def __init__(
        self,
        length: Callable[[bool], int] | None = None,
        *,
        loop: LoopTurns | None = None,
        listener: int = 0,
        threads: int = 0,
        looks_always: bool = False,
        is_trusted: bool = True,
        fake_clock: Attachment | None = None,
    ) -> None: ...
    @property
    def loop(self) -> LoopTurns | None: ...
