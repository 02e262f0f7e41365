from collections.abc import Callable, Iterable
from typing import Any, final

from pyguard._native.http.request import Proxies
from pyguard._native.shm.records import Record

@final
class KeyPart:
    def __init__(self, source: str, name: str, function: Callable[..., Any] | None) -> None: ...

def hash_given(record: Record, proxies: Proxies, parts: Iterable[tuple[str, object]]) -> int: ...
