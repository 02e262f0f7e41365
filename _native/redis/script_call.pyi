from typing import final

from pyguard._native.ratelimit.store import PendingCall

@final
class ScriptCall(PendingCall):
    @property
    def operation(self) -> int: ...
    @property
    def keys(self) -> list[bytes]: ...
    @property
    def descriptions(self) -> list[bytes]: ...
    @property
    def answered(self) -> bool: ...
