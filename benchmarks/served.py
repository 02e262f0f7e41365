"""The app that wrk is pointed at: one Flask view, reached bare or through a guard."""

from flask import Flask, request

from pyguard import Guard, Rule
from pyguard.middleware import WSGIMiddleware

THREATS = {"0" * 64}

flask_app = Flask(__name__)


@flask_app.get("/<lane>/realtime")
def realtime_scan(lane):
    return {"is_threat": request.args.get("sha256") in THREATS}


guard = Guard(
    "bench",
    rules=[
        Rule("loose", path="/open/realtime", rate="1000000/second", key="header:X-Device-Id"),
        Rule("realtime", path="/held/realtime", rate="5000/second", burst=250, key="global"),
    ],
)
guarded = WSGIMiddleware(flask_app, guard)


def app(environ, start_response):
    """One process serves both, so that they differ in nothing else."""
    return (flask_app if environ["PATH_INFO"][1] == "b" else guarded)(environ, start_response)
