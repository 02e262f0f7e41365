"""The WSGI middleware."""

import sys
from wsgiref.types import WSGIApplication

from pyguard._native.adapters.wsgi import WSGIFastPath
from pyguard.guard import Guard
from pyguard.middleware._core.wsgi_adapter import WSGIAdapter
from pyguard.middleware._frameworks.django_errors import hook_django


class WSGIMiddleware(WSGIFastPath):
    """Guards a WSGI app.

    app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    """

    def __init__(self, app: WSGIApplication, guard: Guard) -> None:
        adapter = WSGIAdapter(guard, app)
        super().__init__(app, adapter)
        self.guard = guard
        hook_django(app)
        if sys.modules.get("flask"):
            from pyguard.middleware._frameworks.flask_errors import hook_flask

            hook_flask(app, adapter)
