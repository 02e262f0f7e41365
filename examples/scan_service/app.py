"""The scan API. It needs ENGINE, the host and port of a running engine.

With REDIS_URL, its rates and semaphores hold across every host that is given the same one. With
ZOOKEEPER, those hosts learn from each other that the engine is failing.
"""

import hashlib
import logging
import os
import re

from flask import Flask, abort, request

from pyguard import Guard, Rule
from pyguard.middleware.flask import FlaskGuard

from .accounts import account_of, log_in, plan_of, usage_of
from .engine_client import EngineError, call_engine
from .jobs import Jobs

DEVICE = "header:X-Device-Id"

logging.basicConfig(format="  [worker %(process)d] %(levelname)s %(name)s: %(message)s")

guard = Guard(
    "scan-api",
    rules=[
        Rule("address", rate="500/second"),  # loose: phones share their carriers' addresses
        Rule("device", path="/scan/*", rate="1000/day", burst=20, key=DEVICE),
        # Running or waiting, full scans hold at most four workers. The rest stay free.
        Rule("full", path="/scan/full", concurrency=2, wait=10, queue=2),
        Rule(
            "plan",
            path="/jobs",
            rate=plan_of,
            key="header:X-Api-Key",
            window="calendar",  # all of it comes back on the 1st
            charge_when=lambda status: status == 202,  # a job that is turned away is free
        ),
        Rule(
            "login",
            path="/login",
            rate="5/hour",
            charge_when=lambda status: status == 401,
            ban="1d",
            ban_after=3,
            headers=False,  # a guesser is not told how many tries are left
        ),
    ],
    exempt=["/healthz", "/stats"],
    redis=os.environ.get("REDIS_URL") or None,
    redis_timeout=os.environ.get("REDIS_TIMEOUT", "100ms"),
    zookeeper=os.environ.get("ZOOKEEPER") or None,
)

app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 10_000_000
FlaskGuard(guard).init_app(app)
jobs = Jobs(guard)


def announce(name: str, old: str, new: str) -> None:
    print(f"  [worker {os.getpid()}] breaker {name}: {old} -> {new}\n", end="", flush=True)


@guard.breaker("engine", min_calls=5, recovery=3, concurrency=4, on_change=announce)
def ask_engine(path: str, sample: bytes | None = None, *, timeout: float) -> dict[str, str]:
    return call_engine(path, sample, timeout=timeout)


@app.get("/scan/realtime")
def realtime_scan():
    # Checked outside the breaker: a client's mistake must not count against the engine.
    digest = request.args.get("sha256", "").lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        abort(400, "sha256 must be 64 hexadecimal digits")
    return {"sha256": digest, "worker": os.getpid(), **ask_engine(f"/hashes/{digest}", timeout=3)}


@app.post("/scan/full")
def full_scan():
    sample = request.get_data()
    digest = hashlib.sha256(sample).hexdigest()
    return {"sha256": digest, "worker": os.getpid(), **ask_engine("/scan", sample, timeout=10)}


@app.post("/login")
def login():
    account = log_in(request.form.get("name", ""), request.form.get("password", ""))
    if account is None:
        return {"error": "wrong name or password"}, 401
    return {"api_key": account.api_key}


@app.post("/jobs")
def submit_job():
    if (account := account_of(request)) is None:
        return {"error": "give your key in X-Api-Key"}, 401
    return {"sha256": jobs.submit(account.name, request.get_data())}, 202


@app.get("/usage")
def usage():
    if (account := account_of(request)) is None:
        return {"error": "give your key in X-Api-Key"}, 401
    return usage_of(guard, account)


@app.get("/healthz")
def health():
    return {"ok": True}


@app.get("/stats")
def stats():
    return guard.stats()


@app.errorhandler(EngineError)
def engine_failed(error: EngineError):
    return {"error": "the engine failed"}, 502


@app.errorhandler(TimeoutError)
def engine_timed_out(error: TimeoutError):
    return {"error": "the engine did not answer in time"}, 504
