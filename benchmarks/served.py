"""The apps that wrk is pointed at: one small view, in the variant that ``VARIANT`` names.

wrk plays a proxy on this host, and names each request's client in X-Forwarded-For.
"""

import os

from pyguard import Guard, Overload, Rule

VARIANT = os.environ["VARIANT"]
RATE = "1/day" if "429" in VARIANT else "100/minute"
THREATS = {"0" * 64}


def make_guard():
    rule = Rule("address", rate=RATE)
    if VARIANT == "held":
        rule = Rule("all", rate="5000/second", burst=250, key="global")
    overload = Overload(max_wait=0.25) if VARIANT in ("overload", "429") else None
    return Guard("served", [rule], trusted_proxies=["127.0.0.1"], overload=overload)


def flask_app():
    from flask import Flask, request

    app = Flask(__name__)

    @app.get("/scan")
    def scan():
        return {"is_threat": request.args.get("sha256") in THREATS}

    if VARIANT.startswith("peer"):
        from flask_limiter import Limiter

        app.limiter = Limiter(
            lambda: request.environ.get("HTTP_X_FORWARDED_FOR", "proxy"),
            app=app,
            default_limits=[RATE],
            storage_uri="memory://",
            headers_enabled=True,
        )
    elif VARIANT != "bare":
        from pyguard.middleware.flask import FlaskGuard

        FlaskGuard(make_guard()).init_app(app)
    return app


def fastapi_app():
    from fastapi import FastAPI

    app = FastAPI()

    @app.get("/scan")
    async def scan(sha256: str = ""):
        return {"is_threat": sha256 in THREATS}

    if VARIANT.startswith("peer"):
        from slowapi import Limiter
        from slowapi.middleware import SlowAPIASGIMiddleware

        app.state.limiter = Limiter(
            lambda request: request.headers.get("X-Forwarded-For", "proxy"),
            default_limits=[RATE],
            headers_enabled=True,
        )
        app.add_middleware(SlowAPIASGIMiddleware)  # the faster of its two
    elif VARIANT != "bare":
        from pyguard.middleware import ASGIMiddleware

        app.add_middleware(ASGIMiddleware, guard=make_guard())
    return app


app = {"Flask": flask_app, "FastAPI": fastapi_app}[os.environ["FRAMEWORK"]]()
