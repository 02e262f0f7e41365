from collections.abc import Callable
from typing import Self

from pyguard._native.redis.calling_store import CallingStore
from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.host import Attachment

class FleetStore(CallingStore):
    def __init__(
        self,
        attachment: Attachment,
        timeout: int,
        prefix: bytes,
        start: Callable[[Self], object] | None = None,
        send: Callable[[Self, ScriptCall], object] | None = None,
        on_debit: Callable[[Self], object] | None = None,
    ) -> None: ...
