from collections.abc import Sequence
from typing import final

from pyguard._native.ratelimit.decision import Decision
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.ratelimit.store import PendingCall

OPERATIONS: dict[str, int]

@final
class Terms:
    def __init__(
        self,
        rates: Sequence[Rate],
        on_outage: str | None,
        exact: bool,
        ban: int = 0,
        ban_after: int = 1,
    ) -> None: ...

@final
class Reservation:
    @property
    def decision(self) -> Decision: ...
    @property
    def due(self) -> int: ...
    @property
    def script_call(self) -> PendingCall | None: ...
    @property
    def denied(self) -> bool: ...
    @property
    def is_banned(self) -> bool: ...
    @property
    def tries_again(self) -> bool: ...
    def take(self) -> None: ...
    def wait_for_redis(self) -> None: ...
    def settle(self) -> None: ...
    def cancel(self) -> None: ...
