from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import Context
from typing import Any, Final, final

from pyguard._native.adapters.refusal_log import RefusalLog
from pyguard._native.gate.permit import Permit

_Raw = MutableMapping[str, Any]

@final
class SendHooks:
    def __init__(
        self,
        adapter: object,
        *,
        receive: Callable[[Any], Awaitable[_Raw]],
        send_watched: Callable[[Any, _Raw], Awaitable[None]],
        review: Callable[[Any, _Raw], _Raw | Awaitable[None]],
        wait_for_release: Callable[[Any], Awaitable[None]],
    ) -> None: ...

class SendWrapper:
    _adapter: Final[Any]
    _permit: Final[Permit]
    _refusal_log: Final[RefusalLog]
    _receive: Final[Callable[[], Awaitable[_Raw]]]
    _send: Final[Callable[[_Raw], Awaitable[None]]]
    is_releasing: Final[bool]
    context: Final[Context]
    status: int
    read_ahead: Any
    held: list[_Raw] | None
    ticks: int
    cancel_release: Callable[[], object] | None
    release_error: Exception | None
    readers: int
    has_open_socket: bool
    has_read_body: bool
    drains: bool
    is_replaced: bool
    def __init__(
        self,
        hooks: SendHooks,
        permit: Permit,
        receive: Callable[[], Awaitable[_Raw]],
        send: Callable[[_Raw], Awaitable[None]],
    ) -> None: ...
    def drop_held(self) -> None: ...
    async def release(self, message: _Raw | None) -> None: ...
    def begin(self) -> Callable[[], Awaitable[_Raw]]: ...
    def finish(self) -> None: ...
    def end(self) -> None: ...
    def __call__(self, message: _Raw) -> Awaitable[None]: ...

@final
class SocketSlots:
    def take_from(self, permit: Permit) -> None: ...
    def release(self) -> None: ...
