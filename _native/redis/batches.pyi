from collections.abc import Iterator
from typing import final

from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.host import Attachment

@final
class Batches:
    def __init__(self, attachment: Attachment) -> None: ...
    def __bool__(self) -> bool: ...
    def take(self, *, backlog: bool) -> Iterator[ScriptCall]: ...
