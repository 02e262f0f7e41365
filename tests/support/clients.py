"""Sends requests through either middleware, in this process, with one interface.

client = WSGIClient(guard)
client.get("/login", outcome=401).status      # the view answers 401, unless refused
call = client.start("/scan").admitted()       # stays in the view until call.finish()
"""

import asyncio
import json
import threading
from concurrent.futures import Future
from typing import NamedTuple
from urllib.parse import unquote

from werkzeug.datastructures import Headers
from werkzeug.test import EnvironBuilder

from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.support.waiting import wait_until

PEER = "203.0.113.1"
_BASE_ENVIRON = EnvironBuilder().get_environ()


class Response(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def _pairs(headers):
    return list(headers.items() if isinstance(headers, dict) else headers)


def make_environ(target="/", method="GET", headers=(), peer=PEER, mount=""):
    """As gunicorn builds it. The target and the headers are the wire's bytes, as latin-1."""
    path, _, query = target.partition("?")
    environ = _BASE_ENVIRON | {
        "REQUEST_METHOD": method,
        "SCRIPT_NAME": mount,
        "PATH_INFO": unquote(path, "latin-1"),
        "QUERY_STRING": query,
    }
    if peer is not None:
        environ["REMOTE_ADDR"] = peer
    for name, value in _pairs(headers):
        key = name.upper().replace("-", "_")
        key = key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"
        environ[key] = f"{environ[key]},{value}" if key in environ else value
    return environ


def make_scope(target="/", method="GET", headers=(), peer=PEER, mount=""):
    """As uvicorn builds it."""
    path, _, query = target.partition("?")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "root_path": mount,
        "path": mount + unquote(path, "latin-1").encode("latin-1").decode("utf-8", "replace"),
        "query_string": query.encode("latin-1"),
        "headers": [
            (name.lower().encode(), value.encode("latin-1"))
            for name, value in [("Host", "localhost"), *_pairs(headers)]
        ],
        "client": None if peer is None else (peer, 50000),
        "server": ("localhost", 80),
    }


def call_wsgi(app, environ):
    started, chunks = [], []

    def start_response(status, headers, exc_info=None):
        if exc_info and any(chunks):
            raise exc_info[1]
        assert exc_info or not started, "start_response was called twice"
        started[:] = int(status[:3]), Headers(headers)
        return chunks.append

    body = app(environ, start_response)
    try:
        for chunk in body:
            chunks.append(chunk)
    finally:
        if hasattr(body, "close"):
            body.close()
    return Response(*started, b"".join(chunks))


class Connection:
    """The server's side of an ASGI exchange: fill ``incoming``, and read ``sent``."""

    def __init__(self, *incoming):
        self.incoming = asyncio.Queue()
        self.sent = []
        for message in incoming or [{"type": "http.request", "body": b""}]:
            self.incoming.put_nowait(message)

    async def send(self, message):
        self.sent.append(message)

    async def run(self, app, scope):
        await app(scope, self.incoming.get, self.send)
        return self

    @property
    def response(self):
        start, *rest = self.sent
        assert all(message["type"].endswith(".body") for message in rest)
        headers = [(name.decode(), value.decode("latin-1")) for name, value in start["headers"]]
        body = b"".join(message.get("body", b"") for message in rest)
        return Response(start["status"], Headers(headers), body)


async def call_asgi(app, scope):
    return (await Connection().run(app, scope)).response


class Call:
    """A request in flight. Its view blocks until it is given an outcome."""

    def __init__(self):
        self.raw = None  # the environ or scope, once the view has it
        self.outcome = Future()
        self.answer = None

    def admitted(self):
        wait_until(lambda: self.raw is not None or self.answer.done())
        assert self.raw is not None, self.answer.result()
        return self

    def finish(self, outcome=200):
        """``outcome`` is the status that the view answers, or the exception that it raises."""
        self.outcome.set_result(outcome)
        return self.answer.result(20)


def _status(outcome):
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class _Client:
    def __init__(self, guard):
        self.guard = guard
        self._calls = []

    def get(self, target="/", *, outcome=200, **request):
        """``request`` is what ``make_environ`` takes, so it can name another method."""
        call = Call()
        call.outcome.set_result(outcome)
        return self._send(call, target, request)

    def statuses(self, count, target="/", **request):
        return [self.get(target, **request).status for _ in range(count)]

    def start(self, target="/", **request):
        call = Call()
        self._calls.append(call)
        call.answer = self._start(call, target, request)
        return call

    def close(self):
        for call in self._calls:
            if not call.outcome.done():
                call.outcome.set_result(200)


class WSGIClient(_Client):
    def __init__(self, guard):
        super().__init__(guard)
        self.app = WSGIMiddleware(self._view, guard)

    @staticmethod
    def _view(environ, start_response):
        call = environ["test.call"]
        call.raw = environ
        start_response(f"{_status(call.outcome.result())} Done", [("Content-Type", "text/plain")])
        return [b"served"]

    def _send(self, call, target, request):
        return call_wsgi(self.app, make_environ(target, **request) | {"test.call": call})

    def _start(self, *args):
        answer = Future()

        def run():
            try:
                answer.set_result(self._send(*args))
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return answer


class ASGIClient(_Client):
    """All of its requests share one event loop, which runs in a thread."""

    def __init__(self, guard):
        super().__init__(guard)
        self.app = ASGIMiddleware(self._view, guard)
        ready = Future()

        async def serve():
            stop = asyncio.Event()
            ready.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

        self._thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self._thread.start()
        self._loop, self._stop = ready.result()

    @staticmethod
    async def _view(scope, receive, send):
        call = scope["test.call"]
        call.raw = scope
        status = _status(await asyncio.wrap_future(call.outcome))
        headers = [(b"content-type", b"text/plain")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": b"served"})

    def _send(self, *args):
        return self._start(*args).result(20)

    def _start(self, call, target, request):
        scope = make_scope(target, **request) | {"test.call": call}
        return asyncio.run_coroutine_threadsafe(call_asgi(self.app, scope), self._loop)

    def close(self):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
