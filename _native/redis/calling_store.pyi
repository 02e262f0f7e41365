from pyguard._native.redis.fallback import FallbackStore
from pyguard._native.redis.script_call import ScriptCall

class CallingStore(FallbackStore):
    def answer(self, script_call: ScriptCall, first: int, count: int, reply: bytes) -> bool: ...
    def fail(
        self, script_call: ScriptCall, first: int, count: int, *, may_have_run: bool
    ) -> None: ...
