"""A service that waits for its goodbye however slow the machine is."""

import json
import os

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from pyguard import Guard
from pyguard._control import goodbye
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

goodbye._WAIT_SECONDS = 15
guard = Guard("test", **json.loads(os.environ["OPTIONS"]))


def _view(environ, start_response):
    start_response("200 OK", [])
    return []


wsgi = WSGIMiddleware(_view, guard)
asgi = ASGIMiddleware(Starlette(routes=[Route("/healthz", Response())]), guard)
