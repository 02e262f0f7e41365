"""One service, for WSGI and for ASGI. A test controls it through files in its working directory.

A path is /RULE/ACTION/NAME. Every answer, a refusal too, names its worker in X-Worker.
"""

import asyncio
import io
import json
import os
import time
from pathlib import Path

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

CHUNK = b"x" * 65536
TOUCHY = {"min_calls": 2, "recovery": 3600}

guard = Guard(
    "served",
    rules=[
        Rule("daily", path="/daily/*", rate="1000/day", key="global"),
        Rule("once", path="/once/*", rate="1/day"),
        Rule("pair", path="/pair/*", concurrency=2),
        Rule("single", path="/single/*", concurrency=1),
        Rule("sockets", path="/sockets/*", methods="WEBSOCKET", concurrency=2),
        Rule("line", path="/line/*", concurrency=1, wait=50, queue=1),
        Rule("paced", path="/paced/*", rate="1/minute", wait=200, queue=1),
        Rule("fragile", path="/fragile/*", concurrency=1, breaker=TOUCHY),
        Rule("failing", path="/failing/*", breaker=TOUCHY),
    ],
    exempt=["/healthz"],
    trusted_proxies=os.environ.get("TRUSTED_PROXIES", "").split() or None,
    max_keys=1000,
)

# A server that loads the app before it forks hands its workers a guard that is in use.
with guard.breaker("warm-up", concurrency=10).permit():
    pass


def _route(path):
    _, _, action, name = [*path.split("/"), "", ""][:4]
    if name:
        Path(name).write_text(str(os.getpid()))
        Path(name).rename(f"{name}.entered")
    return action, Path(f"{name}.released")


class _SendfileOnly(io.FileIO):
    def read(self, *_):
        raise AssertionError("the server is copying the file, not using sendfile")


def _endless():
    while True:
        yield CHUNK


def _wsgi_view(environ, start_response):
    action, released = _route(environ["PATH_INFO"])
    while action == "hold" and not released.exists():
        time.sleep(0.005)
    if action == "upload":
        from werkzeug.wrappers import Request

        # As Flask does: werkzeug's ClientDisconnected is a 400, any other error a 500.
        try:
            Request(environ).get_data()
        except Exception as error:
            start_response(f"{getattr(error, 'code', 500)} Aborted", [])
            return [b""]
    status = "500 Internal Server Error" if action == "fail" else "200 OK"
    if action == "stream":
        start_response(status, [])
        return _endless()
    if action == "file":
        start_response(status, [("Content-Length", str(os.path.getsize("download")))])
        return environ["wsgi.file_wrapper"](_SendfileOnly("download"))
    body = json.dumps(guard.stats()).encode() if action == "stats" else b"ok"
    start_response(status, [("Content-Length", str(len(body)))])
    return [body]


async def _asgi_view(scope, receive, send):
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": message["text"]})
        return
    action, released = _route(scope["path"])
    while action == "hold" and not released.exists():
        await asyncio.sleep(0.005)
    while action == "upload" and (message := await receive()).get("more_body", True):
        if message["type"] == "http.disconnect":
            raise ConnectionError("the client has left")  # as Starlette does
    await send({"type": "http.response.start", "status": 500 if action == "fail" else 200})
    if action == "stream":
        await send({"type": "http.response.body", "body": CHUNK, "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        return
    body = json.dumps(guard.stats()).encode() if action == "stats" else b"ok"
    await send({"type": "http.response.body", "body": body})


_guarded_wsgi = WSGIMiddleware(_wsgi_view, guard)
_guarded_asgi = ASGIMiddleware(_asgi_view, guard)


def wsgi(environ, start_response):
    def start(status, headers, *error):
        return start_response(status, [*headers, ("X-Worker", str(os.getpid()))], *error)

    return _guarded_wsgi(environ, start)


async def asgi(scope, receive, send):
    async def stamp(message):
        if message["type"] == "http.response.start":
            worker = (b"x-worker", b"%d" % os.getpid())
            message = {**message, "headers": [*message.get("headers", ()), worker]}
        await send(message)

    if scope["type"] != "lifespan":
        await _guarded_asgi(scope, receive, stamp)
