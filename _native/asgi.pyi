from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from pyguard._native.permit import Permit

_Raw = MutableMapping[str, Any]

class Relay:
    status: int
    has_open_socket: bool
    read_ahead: Any
    def __init__(
        self,
        permit: Permit,
        receive: Callable[[], Awaitable[_Raw]],
        send: Callable[[_Raw], Awaitable[None]],
    ) -> None: ...
    @property
    def _permit(self) -> Permit: ...
    @property
    def _receive(self) -> Callable[[], Awaitable[_Raw]]: ...
    @property
    def _send(self) -> Callable[[_Raw], Awaitable[None]]: ...
    def __call__(self, message: _Raw) -> Awaitable[None]: ...
