from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pyguard._native.gate.gate import Gate

class WSGIFastPath:
    app: WSGIApplication
    _is_exempt: Callable[[WSGIEnvironment], bool] | None
    def __init__(self, app: WSGIApplication, gate: Gate, adapter: object) -> None: ...
    def __call__(
        self, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]: ...
