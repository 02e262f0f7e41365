import time

from flask import Flask, g, request

from pyguard.middleware.flask import FlaskGuard
from tests.middleware.conformance.service import LOGIN, REPORT, guard, is_released, quota

app = Flask(__name__)
fg = FlaskGuard(guard, app)


@app.before_request
def authenticate():
    g.user = request.headers.get("User")


@app.get("/healthz")
@app.route("/open/<path:rest>", methods=["GET", "POST"])
def anything(rest=""):
    return "ok"


@app.post("/login")
@fg.limit(**LOGIN)
def login():
    return "", 200 if g.user else 401


@app.route("/report", methods=["GET", "POST"])
@fg.limit(**REPORT)
def report():
    return "ok"


@app.get("/stream")
@fg.limit(concurrency=1)
def stream():
    def chunks():
        yield b"first"
        while not is_released():
            time.sleep(0.005)
        yield b"last"

    return chunks()


@app.get("/refuse")
def refuse():
    quota.acquire(wait=0)


@app.get("/fail")
def fail():
    raise KeyError
