from collections.abc import Callable
from typing import final

from pyguard._native.shm.host import Attachment

PRIORITIES: dict[str, int]

@final
class Shedder:
    def __init__(
        self, attachment: Attachment, max_wait: int, warn: Callable[[str], object]
    ) -> None: ...
    def counts(self) -> tuple[list[int], list[int], int]: ...
