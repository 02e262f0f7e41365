from typing import Any, final

from pyguard._native.gate.gate import Gate
from pyguard._native.http.keys import KeyPart
from pyguard._native.http.request import Request
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.records import Record

@final
class Peek:
    def script_call(self) -> ScriptCall | None: ...
    def answer(self, script_call: ScriptCall, reply: bytes) -> bool: ...
    def refill(self) -> None: ...
    def buckets(self) -> list[dict[str, Any]]: ...

def peek_at_key(
    record: Record, rates: tuple[Rate, ...], parts: tuple[KeyPart, ...], request: Request
) -> Peek: ...
def peek_at_request(
    gate: Gate, request: Request
) -> list[tuple[str, dict[str, str], list[Peek]]] | None: ...
