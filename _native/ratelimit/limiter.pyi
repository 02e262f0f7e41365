from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar, final

from pyguard._native.ratelimit.decision import Decision
from pyguard._native.ratelimit.reservation import Reservation, Terms
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.records import Record

_Subclass = TypeVar("_Subclass", bound=type[Buckets])
_Rate: TypeAlias = str | tuple[int, float] | EllipsisType | None

@final
class PublishedTable:
    table: Mapping[str, Any] | None

class Buckets:
    def __init__(
        self,
        record: Record,
        store: Store,
        terms: Terms,
        published: PublishedTable,
        terms_for: Callable[[Mapping[str, Any] | None], Terms],
        locate: Callable[[object, object], tuple[Terms, int]] | None,
    ) -> None: ...
    @property
    def _store(self) -> Store: ...
    @property
    def _record(self) -> Record: ...
    def allow(self, key: object = "", cost: float = 1, *, rate: _Rate = ...) -> bool: ...
    def check(self, key: object = "", cost: float = 1, *, rate: _Rate = ...) -> Decision: ...
    def _start(
        self, operation: int, key: object, cost: float, rate: _Rate, wait: int
    ) -> Reservation: ...

def called_directly(subclass: _Subclass) -> _Subclass: ...
