from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pyguard._native.gate import Gate

class Application:
    app: WSGIApplication
    def __init__(self, app: WSGIApplication, gate: Gate) -> None: ...
    def __call__(
        self, environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]: ...
