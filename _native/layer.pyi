from collections.abc import Callable
from typing import Any

from pyguard._native.gate import Gate
from pyguard._native.permit import Permit

class Layer:
    get_response: Callable[[Any], Any]
    _plain_kind: type | None
    def __init__(
        self,
        get_response: Callable[[Any], Any],
        gate: Gate,
        front: object,
        is_exempt: list[Callable[[Any], bool]],
    ) -> None: ...
    def __call__(self, request: Any) -> Any: ...

def add_limits(permit: Permit, response: Any) -> None: ...
