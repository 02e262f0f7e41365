"""A service for the command to look at. Its one argument is in the environment."""

import json
import os

from prometheus_client import CollectorRegistry, generate_latest

from pyguard import Guard, Rule
from pyguard.metrics import GuardCollector
from pyguard.middleware import WSGIMiddleware

guard = Guard(
    **json.loads(os.environ["GUARD"]),
    rules=[
        Rule("all", rate="1000000/day"),
        Rule("daily", path="/daily", rate="200/day"),
        Rule("once", path="/once", rate="1/day"),
        Rule("route", path="/route", breaker=True),
    ],
    exempt=["/healthz", "/metrics"],
    redis_timeout=20,
)
registry = CollectorRegistry()
registry.register(GuardCollector(guard))


def view(environ, start_response):
    if environ["PATH_INFO"] == "/sms":
        guard.limiter("sms", "50/day").acquire()
    start_response("200 OK", [])
    return [
        generate_latest(registry) if environ["PATH_INFO"] == "/metrics" else b"%d" % os.getpid()
    ]


app = WSGIMiddleware(view, guard)
