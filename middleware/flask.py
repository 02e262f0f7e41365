"""The Flask extension."""

from flask import Flask

from pyguard.guard import Guard
from pyguard.middleware.wsgi import WSGIMiddleware


class FlaskGuard:
    """Guards a Flask app. A refusal raised in a view becomes its 429 or 503.

    FlaskGuard(guard).init_app(app)
    """

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def init_app(self, app: Flask) -> None:
        earlier = app.extensions.get("pyguard")
        if earlier is not None and earlier.guard is self.guard:
            return  # a second layer would charge each request twice
        middleware = WSGIMiddleware(app.wsgi_app, self.guard)
        middleware._catch_refusals(app)
        app.wsgi_app = middleware  # type: ignore[method-assign]
        app.extensions["pyguard"] = self
