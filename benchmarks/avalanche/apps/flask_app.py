"""The service in Flask, the only one that Flask-Limiter can guard."""

import os
import uuid
from collections.abc import Callable
from typing import Any

from flask import Flask, request
from werkzeug.middleware.shared_data import SharedDataMiddleware

from pyguard.middleware.flask import FlaskGuard

from .common import ask_engine, burn, full_scan, get_guard, is_guarded, setting, work


def with_request_id(inner: Any) -> Any:
    def middleware(environ: dict[str, Any], start_response: Any) -> Any:
        environ["request_id"] = uuid.uuid4().hex
        return inner(environ, start_response)

    return middleware


def view() -> str:
    request.get_data()
    return work(request.query_string.decode())


app: Any = Flask(__name__)
if is_guarded("last"):
    FlaskGuard(get_guard()).init_app(app)
app.wsgi_app = with_request_id(SharedDataMiddleware(app.wsgi_app, {"/static": os.getcwd()}))
if is_guarded("first"):
    FlaskGuard(get_guard()).init_app(app)

views: dict[str, Callable[[], str]] = {
    "/work": view,
    "/urgent": view,
    "/burn": burn,
    "/full": full_scan,
    "/engine": ask_engine,
    "/ready": lambda: str(os.getpid()),
}
if setting("contender") == "pyguard":
    views["/engine"] = get_guard().breaker("engine", concurrency=1, slow=0.25)(ask_engine)
elif setting("contender") == "Flask-Limiter":
    from flask_limiter import Limiter

    # Its counts must be in Redis to hold across workers.
    options: Any = {"storage_uri": setting("redis"), "strategy": "sliding-window-counter"}
    app.limiter = Limiter(lambda: setting("name"), app=app, **options)
    for path, rate in setting("limits").items():
        views[path] = app.limiter.limit(f"{rate}/second")(views[path])
for path, each in views.items():
    app.add_url_rule(path, path, each, methods=["GET", "POST"])
