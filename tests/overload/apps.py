"""A service that sheds. /block/NAME stops its worker, loop and all, until NAME.released exists."""

import os
from pathlib import Path

from gevent.monkey import get_original

from pyguard import Guard, Overload, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.overload.service import MAX_WAIT

_sleep = get_original("time", "sleep")


def _sample():
    Path(f"{os.getpid()}.sampled").touch()
    return (1 if Path("hot").exists() else 0), 0


guard = Guard(
    "shedding",
    rules=[
        Rule("closed", path="/closed", rate="0/day"),
        Rule("patient", path=["/closed", "/patient", "/block/*", "/scale"], max_wait=600),
        Rule("hasty", path="/hasty", max_wait=0.1),
        Rule("minute", path="/minute", max_wait=60),
    ],
    exempt=["/healthz"],
    trusted_proxies=["unix", "127.0.0.1"],
    overload=Overload(MAX_WAIT, decay=0.5, floor=0.5, sampler=_sample),
    max_keys=1000,
)


def _view(path):
    if path.startswith("/block/"):
        name = path.removeprefix("/block/")
        Path(f"{name}.entered").touch()
        while not Path(f"{name}.released").exists():
            _sleep(0.005)
    return f"{os.getpid()} {guard.scale}".encode()


def _wsgi(environ, start_response):
    body = _view(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def _asgi(scope, receive, send):
    if scope["type"] == "http":
        body = _view(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})


wsgi = WSGIMiddleware(_wsgi, guard)
asgi = ASGIMiddleware(_asgi, guard)
