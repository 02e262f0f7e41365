"""The WSGI middleware."""

import sys
from typing import Any
from wsgiref.types import WSGIApplication

from pyguard._native.adapters.wsgi import WSGIFastPath
from pyguard._native.base.refusals import Refused
from pyguard.guard import Guard
from pyguard.middleware._core.apps import layers
from pyguard.middleware._core.django_errors import hook_django
from pyguard.middleware._core.wsgi_adapter import WSGIAdapter


class WSGIMiddleware(WSGIFastPath):
    """Guards a WSGI app.

    app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    """

    def __init__(self, app: WSGIApplication, guard: Guard) -> None:
        self._adapter = WSGIAdapter(guard)
        self.guard = guard
        super().__init__(app, self._adapter)
        hook_django(app)
        if flask := sys.modules.get("flask"):
            for layer in layers(app):
                if isinstance(layer, flask.Flask):
                    self._catch_refusals(layer)

    def _catch_refusals(self, app: Any) -> None:
        """Flask would log a refusal as an error, or give it to the app's handler for those."""
        import flask

        from pyguard.middleware._core.flask_errors import catch_refusals, own_handlers

        def respond(refusal: Refused) -> object:
            answer = self._adapter.answer_from_view(flask.request.environ, refusal, asgi=False)
            for scope in (*flask.request.blueprints, None):
                for handler in own_handlers(app, scope, type(refusal), None):
                    response = app.make_response(app.ensure_sync(handler)(refusal))
                    response.headers.extend(answer.essential_headers(response.headers))
                    return response
            return app.response_class([answer.body], answer.status, answer.headers)

        catch_refusals(app, respond)
