"""The services of a chain, in Flask: a gateway calls scan, which calls the engine.

They have the same guards for both contenders, who differ only in ``make_adapter``.
"""

import os
import time
from typing import Any

import requests
from flask import Flask, request
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3.connection import HTTPConnection
from urllib3.util import Retry
from werkzeug.datastructures import EnvironHeaders

from pyguard import Guard, Overload, Rule
from pyguard.clients.requests import GuardedAdapter
from pyguard.middleware.flask import FlaskGuard

from .common import ask_engine, setting, work
from .records import GIVES_UP, TENANT, record

ROLE = setting("framework").removeprefix("chain-")
DEADLINE = setting("deadline")
BY_TENANT = f"header:{TENANT}"
RULES = {
    "none": [],
    "deadline": [Rule("deadline", deadline=DEADLINE)],
    "rate": [Rule("tenant", rate="10/second", key=BY_TENANT)],
    "slots": [Rule("tenant", concurrency_per_key=2, key=BY_TENANT)],
    "priority": [
        Rule("urgent", path="/urgent", priority="high"),
        Rule("background", path="/background", priority="low"),
    ],
    "quota": [Rule("quota", rate="4/second", key="global")],
}

guard = Guard(
    setting("name"),
    RULES[setting("rules")],
    # A request without the header, as at the front of the chain, is known by its address.
    overload=Overload(max_wait=DEADLINE / 2, key=BY_TENANT),
    exempt=["/ready"],
    redis=setting("redis") or None,
)
app: Any = Flask(__name__)
FlaskGuard(guard, app)


def make_adapter() -> BaseAdapter:
    if setting("contender") == "pyguard":
        return GuardedAdapter(guard, propagate=True, rate=setting("pace"))
    retry = Retry(total=3, backoff_factor=0.1, status_forcelist=[502, 503, 504])
    return HTTPAdapter(max_retries=retry)


session = requests.Session()
session.trust_env = False  # the machine's proxies are not for loopback
session.mount("http://", make_adapter())


def passed_on() -> dict[str, str]:
    """The headers for the upstream. Each client's address is a tenant."""
    headers = {TENANT: str(request.remote_addr)}
    return headers | {
        name: its for name in (TENANT, GIVES_UP) if (its := request.headers.get(name))
    }


def forward() -> Any:
    answer = session.get(setting("upstream") + request.path, headers=passed_on(), timeout=DEADLINE)
    headers = {name: its for name, its in answer.headers.items() if name == "Retry-After"}
    return answer.content, answer.status_code, headers


@app.errorhandler(requests.RequestException)
def upstream_failed(_: Exception) -> Any:
    return "The upstream is unavailable", 503


for path in "/work", "/urgent", "/background":
    app.add_url_rule(path, path, ask_engine if ROLE == "engine" else forward)
app.add_url_rule("/lookup", "/lookup", forward if ROLE == "gateway" else lambda: work(""))
app.add_url_rule("/ready", "/ready", lambda: str(os.getpid()))


def record_answers(inner: Any) -> Any:
    """Outside the guard, so that it sees refusals too."""

    def middleware(environ: dict[str, Any], start_response: Any) -> Any:
        began, headers = time.monotonic(), EnvironHeaders(environ)

        def start(status: str, *rest: Any) -> Any:
            record(setting("records"), environ["PATH_INFO"], headers, int(status[:3]), began)
            return start_response(status, *rest)

        return inner(environ, start)

    return middleware


def record_attempts(getresponse: Any) -> Any:
    """Below both contenders' retries. A call has just been sent when its answer is awaited."""

    def recorded(connection: HTTPConnection) -> Any:
        record(setting("records"), request.path, passed_on())
        return getresponse(connection)

    return recorded


if ROLE == "engine":
    app.wsgi_app = record_answers(app.wsgi_app)
elif ROLE == "scan":
    HTTPConnection.getresponse = record_attempts(HTTPConnection.getresponse)  # type: ignore[method-assign]
