from collections.abc import Callable
from typing import Any, final

from pyguard._native.adapters.refusal_log import RefusalLog
from pyguard._native.gate.gate import RequestContext
from pyguard._native.gate.permit import Permit

UNCHECKED: str

class DjangoFastPath:
    get_response: Callable[[Any], Any]
    _fast_class: type | None
    def __init__(
        self,
        get_response: Callable[[Any], Any],
        adapter: object,
        exemptions: list[bool],
        may_be_exempt: Callable[[Any], bool],
    ) -> None: ...
    def __call__(self, request: Any) -> Any: ...
    def process_view(self, request: Any, view: Any, args: Any, kwargs: Any, /) -> Any: ...

@final
class RefusalScope:
    def __enter__(self) -> RefusalLog: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

def note_unchecked(permit: Permit) -> None: ...
def admit_late(context: RequestContext) -> Permit: ...
def hides_no_refusal(response: Any) -> bool: ...
def finish_response(permit: Permit, response: Any) -> Any: ...
