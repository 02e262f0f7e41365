from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, final

from pyguard._native.address import Networks

@final
class Proxies:
    def __init__(
        self,
        trusted: Networks,
        trusts_unix: bool,
        hops: int,
        ipv6_prefix: int,
        warn: Callable[[], object],
    ) -> None: ...
    def request(
        self, raw: MutableMapping[str, Any], asgi: bool, path: str | None = None
    ) -> Request: ...

@final
class Request:
    @property
    def method(self) -> str: ...
    @property
    def path(self) -> str: ...
    @property
    def client(self) -> str | None: ...
    @property
    def headers(self) -> Mapping[str, str]: ...
    @property
    def raw(self) -> MutableMapping[str, Any]: ...
    @property
    def environ(self) -> MutableMapping[str, Any] | None: ...
    @property
    def scope(self) -> MutableMapping[str, Any] | None: ...
    @property
    def _has_deposit(self) -> bool: ...
    def _note_wait(self, fd: int, lag: int | None, reads_body_first: bool) -> None: ...
