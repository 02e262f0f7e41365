from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, final

from pyguard._native.base.refusals import Refused
from pyguard._native.gate.blocks import Blocklist
from pyguard._native.gate.permit import Permit
from pyguard._native.gate.rule import CompiledRule
from pyguard._native.http.address import Networks
from pyguard._native.http.request import Proxies, Request
from pyguard._native.overload.shedding import Shedder
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.host import Attachment

CONTEXT_KEY: str

@final
class RuleSet:
    def __init__(self, rules: Iterable[CompiledRule]) -> None: ...
    @property
    def has_conditions(self) -> bool: ...

@final
class RequestContext:
    user: object
    native: Any
    @property
    def adapter(self) -> Any: ...
    @property
    def gate(self) -> Gate: ...
    @property
    def request(self) -> Request: ...
    def apply_limit(
        self, limit: object, rules: RuleSet, method: object = None
    ) -> Permit | None: ...
    def before_view(self) -> Refused | None: ...
    def has_applied(self, limit: object) -> bool: ...

@final
class Gate:
    def __init__(
        self,
        store: Store,
        proxies: Proxies,
        shedder: Shedder,
        *,
        headers: str,
        exempt_paths: Iterable[object],
        exempt_networks: Networks,
        exempt_tests: Iterable[Callable[[Request], bool]],
    ) -> None: ...
    @property
    def attachment(self) -> Attachment: ...
    @property
    def proxies(self) -> Proxies: ...
    @property
    def shedder(self) -> Shedder: ...
    @property
    def limits_queue_age(self) -> bool: ...
    @property
    def blocklist(self) -> Blocklist: ...
    def blocks(self, request: Request) -> bool: ...
    def install(self, rules: Iterable[CompiledRule]) -> None: ...
    def receive(self, request: Request, adapter: object, is_exempt: bool) -> Permit: ...
    def resume(self, permit: Permit) -> None: ...
    def admit(
        self, raw: MutableMapping[str, Any], asgi: bool, adapter: object, receive: object = None
    ) -> Permit: ...
