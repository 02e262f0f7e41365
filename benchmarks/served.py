"""The app that wrk is pointed at: one Flask view, reached bare or through a guard."""

from flask import Flask, request

from pyguard import Guard, Rule
from pyguard.middleware import WSGIMiddleware

THREATS = {"0" * 64}
HEADERS = [
    ("RateLimit-Policy", '"loose";q=1000000;w=1'),
    ("RateLimit", '"loose";a=999999;w=1;r=999999;t=1'),
]

flask_app = Flask(__name__)


@flask_app.get("/<lane>/realtime")
def realtime_scan(lane):
    return {"is_threat": request.args.get("sha256") in THREATS}


def with_fixed_headers(environ, start_response):
    """No guard, but headers like its own, which the server has to check and send."""
    return flask_app(environ, lambda status, headers: start_response(status, headers + HEADERS))


LOOSE = Rule("loose", path="/<lane>/realtime", rate="1000000/second", key="header:X-Device-Id")
HELD = Rule("realtime", path="/held/realtime", rate="5000/second", burst=250, key="global")
LANES = {
    "bare": flask_app,
    "head": with_fixed_headers,
    "open": WSGIMiddleware(flask_app, Guard("open", [LOOSE])),
    "mute": WSGIMiddleware(flask_app, Guard("mute", [LOOSE], headers="none")),
    "held": WSGIMiddleware(flask_app, Guard("held", [HELD])),
}


def app(environ, start_response):
    """One process serves them all, so that they differ in nothing else."""
    return LANES[environ["PATH_INFO"][1:5]](environ, start_response)
