from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import Context
from typing import Any, Final, Generic, Literal, TypeVar, final

from pyguard._native.adapters.refusal_log import RefusalLog
from pyguard._native.gate.permit import Permit
from pyguard._native.http.request import Request

_Raw = MutableMapping[str, Any]
_Wrapper = TypeVar("_Wrapper", bound=SendWrapper, covariant=True)

@final
class Entrance(Generic[_Wrapper]):
    def __init__(self, adapter: object, kind: type[_Wrapper], timer: object) -> None: ...
    def admit(
        self,
        scope: _Raw,
        receive: Callable[[], Awaitable[_Raw]],
        send: Callable[[_Raw], Awaitable[None]],
        /,
    ) -> _Wrapper: ...

class SendWrapper:
    _adapter: Final[Any]
    _permit: Final[Permit]
    _refusal_log: Final[RefusalLog]
    _receive: Final[Callable[[], Awaitable[_Raw]]]
    _send: Final[Callable[[_Raw], Awaitable[None]]]
    is_releasing: Final[bool]
    context: Final[Context]
    status: Final[int]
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
    def drop_held(self) -> None: ...
    async def release(self, message: _Raw | None) -> None: ...
    def begin(self) -> Callable[[], Awaitable[_Raw]] | Literal[False]: ...
    def finish(self) -> bool: ...
    def end(self) -> None: ...
    def __call__(self, message: _Raw) -> Awaitable[None]: ...

@final
class SocketSlots:
    def take_from(self, permit: Permit) -> None: ...
    def release(self) -> None: ...

def last_header(scope: _Raw, name: bytes) -> bytes | None: ...
def may_have_body(scope: _Raw) -> bool: ...
def has_origin(request: Request) -> bool: ...
def encode_headers(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]: ...
