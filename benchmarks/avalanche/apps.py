"""The services under load. The server calls ``flask_app()`` or ``asgi_app()`` in each worker."""

import json
import logging
import mmap
import os
import struct
import time
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from pyguard import Guard, Overload, Rule

WORKERS = 4
HANDLER = 0.05
MAX_WAIT = 0.25
FULL_SCAN = 0.25
DIALS = struct.Struct("dd")  # the seconds that the handler and the engine take; set from outside

RULES = {
    "none": [],
    "auto": [Rule("pool", concurrency="auto")],
    "lanes": [
        Rule("realtime", path="/work", priority="high"),
        Rule("full", path="/full", concurrency=1, priority="low"),
    ],
    "adaptive": [Rule("cpu", path="/burn", rate="60/second", burst=6, key="global", adaptive=True)],
}


@cache
def setting(name: str) -> Any:
    return json.loads(os.environ["AVALANCHE"])[name]


@cache
def _dials() -> mmap.mmap:
    with open(setting("dials"), "r+b") as file:
        return mmap.mmap(file.fileno(), DIALS.size)


def work() -> str:
    time.sleep(DIALS.unpack(_dials())[0])
    return "done"


def burn() -> str:
    until = time.thread_time() + DIALS.unpack(_dials())[0]
    while time.thread_time() < until:
        sum(range(1000))
    return "done"


def full_scan() -> str:
    time.sleep(FULL_SCAN)
    return "done"


def ask_engine() -> str:
    time.sleep(DIALS.unpack(_dials())[1])
    return "done"


def make_guard() -> Guard:
    logging.getLogger("pyguard").setLevel(logging.ERROR)
    overload = Overload(max_wait=MAX_WAIT)
    return Guard("avalanche", RULES[setting("rules")], overload=overload, exempt=["/ready"])


def flask_app() -> Any:
    from flask import Flask

    from pyguard.middleware.flask import FlaskGuard

    app = Flask(__name__)
    views = {"/work": work, "/burn": burn, "/full": full_scan, "/engine": ask_engine}
    if setting("contender") == "pyguard":
        guard = make_guard()
        FlaskGuard(guard).init_app(app)
        views["/engine"] = guard.breaker("engine", concurrency=1, slow=0.25)(ask_engine)
    elif setting("contender") == "Flask-Limiter":
        from flask_limiter import Limiter

        # Its counts must be in Redis to hold across workers.
        options = {"storage_uri": setting("redis"), "strategy": "sliding-window-counter"}
        app.limiter = Limiter(lambda: "all", app=app, **options)  # type: ignore[attr-defined]
        for path, rate in setting("limits").items():
            views[path] = app.limiter.limit(f"{rate}/second")(views[path])
    for path, view in views.items():
        app.add_url_rule(path, path, view)
    app.add_url_rule("/ready", "ready", lambda: str(os.getpid()))
    return app


def asgi_app() -> Any:
    from anyio.to_thread import current_default_thread_limiter
    from fastapi import FastAPI

    from pyguard.middleware import ASGIMiddleware

    @asynccontextmanager
    async def size_pool(_: object) -> Any:
        current_default_thread_limiter().total_tokens = WORKERS
        yield

    async def burn_on_the_loop() -> str:
        return burn()

    app = FastAPI(lifespan=size_pool)
    app.get("/work", response_model=None)(work)  # checking a model takes a second turn in the pool
    app.get("/burn")(burn_on_the_loop)
    app.get("/ready")(os.getpid)
    if setting("contender") == "pyguard":
        app.add_middleware(ASGIMiddleware, guard=make_guard())
    return app
