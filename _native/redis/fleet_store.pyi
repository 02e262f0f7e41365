from collections.abc import Callable
from typing import Self

from pyguard._native.redis.fallback import FallbackStore
from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.host import Attachment

class FleetStore(FallbackStore):
    def __init__(
        self,
        attachment: Attachment,
        timeout: int,
        prefix: bytes,
        start: Callable[[Self], object] | None = None,
        send: Callable[[Self, ScriptCall], object] | None = None,
        on_debit: Callable[[Self], object] | None = None,
    ) -> None: ...
    def answer(self, script_call: ScriptCall, first: int, count: int, reply: bytes) -> bool: ...
    def fail(
        self, script_call: ScriptCall, first: int, count: int, *, may_have_run: bool
    ) -> None: ...
