from collections.abc import Callable
from typing import Any, final

@final
class KeyPart:
    def __init__(self, source: str, name: str, function: Callable[..., Any] | None) -> None: ...
