"""One limit by address in a Flask app, beside Flask-Limiter: what it adds, and a whole 429."""

import flask
import flask_limiter
from flask_limiter.util import get_remote_address

from benchmarks.callers import TIGHT, USUAL, refusal_row, row, time_apps, wsgi_caller
from pyguard import Rule
from pyguard.middleware.flask import FlaskGuard

ROWS = [
    row("Flask", "rule", "Flask-Limiter", "default limit", 35),
    row("Flask", "decorator", "Flask-Limiter", "decorator", 8),
    refusal_row("Flask", "429", "Flask-Limiter", "429", 20),
    refusal_row("Flask", "429 through a hook", "Flask-Limiter", "429 through a hook"),
]
ADMITTING = ["bare", "rule", "decorator", "peer's default limit", "peer's decorator"]
REFUSING = ["429", "429 through a hook", "peer's 429", "peer's 429 through a hook"]


def flask_app(kind, make_guard):
    app, view = flask.Flask(__name__), lambda: "ok"
    rate = TIGHT if "429" in kind else USUAL
    if kind.startswith("peer's"):
        defaults = [] if "decorator" in kind else [rate]
        app.limiter = flask_limiter.Limiter(  # the app's hooks refer to it only weakly
            get_remote_address,
            app=app,
            default_limits=defaults,
            storage_uri="memory://",
            headers_enabled=True,
        )
        view = view if defaults else app.limiter.limit(rate)(view)
    elif kind == "decorator":
        view = FlaskGuard(make_guard(name=kind), app).limit(rate)(view)
    elif kind != "bare":
        FlaskGuard(make_guard(Rule("address", rate=rate), name=kind.replace(" ", "-")), app)
    if "hook" in kind:
        app.after_request(lambda response: response)
    app.add_url_rule("/scan", "scan", view)
    return wsgi_caller(app, "/scan")


def test_added_cost(figures, make_guard):
    expected = {kind: (200, kind != "bare") for kind in ADMITTING}
    figures |= time_apps("Flask", lambda kind: flask_app(kind, make_guard), expected)


def test_refusal(figures, make_guard):
    expected = dict.fromkeys(REFUSING, (429, True))
    figures |= time_apps("Flask", lambda kind: flask_app(kind, make_guard), expected)
