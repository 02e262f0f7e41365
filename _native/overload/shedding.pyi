from collections.abc import Callable, Iterable
from typing import final

from pyguard._native.http.keys import KeyPart
from pyguard._native.http.request import Request
from pyguard._native.overload.server_queue import ServerQueue
from pyguard._native.shm.host import Attachment

PRIORITIES: dict[str, int]

@final
class Shedder:
    find_queue: Callable[[Request, ServerQueue | None], ServerQueue]
    def __init__(
        self,
        attachment: Attachment,
        max_wait: int,
        key: Iterable[KeyPart],
        find_queue: Callable[[Request, ServerQueue | None], ServerQueue],
        pool_waiting: Callable[[], int],
        warn: Callable[[], object],
    ) -> None: ...
    @property
    def has_signal(self) -> bool: ...
    def counts(self) -> tuple[list[int], list[int], int]: ...
