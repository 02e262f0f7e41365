"""A real upstream, and each of the clients behind one small interface."""

import asyncio
import contextvars
import os
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from types import SimpleNamespace

import aiohttp
import httpx
import httpx2
import pytest
import requests

from pyguard.clients import httpx as guarded_httpx
from pyguard.clients import httpx2 as guarded_httpx2
from pyguard.clients.aiohttp import GuardedMiddleware
from pyguard.clients.requests import GuardedAdapter
from pyguard.middleware.wsgi import WSGIMiddleware
from tests.support.clients import call_wsgi, make_environ


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            body = b"".join(takewhile(bytes.strip, self.rfile))  # to a blank line, or a hang-up
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server = self.server
        server.seen.append((self.command, body))
        server.timeouts.append(self.headers.get("X-Request-Timeout-Ms"))
        step = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        step = step() if callable(step) else step
        step, headers = step if isinstance(step, tuple) else (step, {})
        if step == "hang":
            server.ending.wait()
        if step in ("hang", "drop"):
            self.close_connection = True
            return
        if step in ("slow", "trickle"):
            self.answer_slowly(step)
            return
        is_broken = step in ("cut", "stall")
        # In chunks, because urllib3 before 2.0 takes a body that is short of its length as whole.
        framing = {"Transfer-Encoding": "chunked"} if is_broken else {"Content-Length": "4"}
        self.send_response(200 if is_broken else step)
        for name, value in (framing | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if is_broken:
            self.wfile.write(b"4\r\nbo")
            self.close_connection = True
            if step == "stall":
                server.ending.wait()
        elif self.command != "HEAD":
            self.wfile.write(b"body")

    def answer_slowly(self, step):
        self.send_response(200)
        self.send_header("Content-Length", "4" if step == "slow" else "1000000")
        self.end_headers()
        if step == "slow":
            self.server.go_on.wait()
            self.wfile.write(b"body")
        while step == "trickle" and not self.server.ending.wait(0.05):
            self.wfile.write(b".")

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = answer

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture
def make_upstream():
    """Each step of a script is a status, one with headers, a mishap, or a function that returns
    any of those. The last one repeats.
    """
    with ExitStack() as cleanup:

        def make(*script):
            server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.script, server.seen, server.ending = list(script), [], threading.Event()
            server.timeouts, server.go_on = [], threading.Event()
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            cleanup.callback(server.shutdown)
            cleanup.callback(server.ending.set)
            cleanup.callback(server.go_on.set)
            return server

        yield make


class Requests:
    Error, Timeout = requests.RequestException, requests.Timeout

    def __init__(self, guard, **settings):
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.mount("http://", GuardedAdapter(guard, **settings))
        self.close = self.session.close

    def send(self, url, method="GET", body=None, **options):
        return self.session.request(method, url, data=body, **options)

    def open(self, url):
        return self.session.get(url, stream=True)

    def read(self, response):
        return response.content

    def drop(self, response):
        response.close()


class Httpx(Requests):
    Error, Timeout = httpx.TransportError, httpx.TimeoutException
    library, guarded = httpx, guarded_httpx

    def __init__(self, guard, sending=None, **settings):
        inner = self.library.HTTPTransport(verify=False, **(sending or {}))
        transport = self.guarded.GuardedTransport(guard, inner, **settings)
        self.client = self.library.Client(transport=transport, follow_redirects=True)
        self.close = self.client.close

    def send(self, url, method="GET", body=None, **options):
        return self.client.request(method, url, content=body, **options)

    def open(self, url):
        return self.client.send(self.client.build_request("GET", url), stream=True)

    def read(self, response):
        return response.read()


class Loop(asyncio.Runner):
    def run(self, coroutine):
        """In the caller's context, which has the request's deadline."""
        return super().run(coroutine, context=contextvars.copy_context())


def as_async(body):
    async def chunks():
        for chunk in body:
            yield chunk

    return body if isinstance(body, bytes | None) else chunks()


class AsyncHttpx(Httpx):
    def __init__(self, guard, sending=None, **settings):
        inner = self.library.AsyncHTTPTransport(verify=False, **(sending or {}))
        transport = self.guarded.AsyncGuardedTransport(guard, inner, **settings)
        self.client = self.library.AsyncClient(transport=transport, follow_redirects=True)
        self.runner = Loop()

    def send(self, url, method="GET", body=None, **options):
        return self.runner.run(super().send(url, method, as_async(body), **options))

    def open(self, url):
        return self.runner.run(super().open(url))

    def read(self, response):
        return self.runner.run(response.aread())

    def drop(self, response):
        self.runner.run(response.aclose())

    def close(self):
        self.runner.run(self.client.aclose())
        self.runner.close()


class Httpx2(Httpx):
    Error, Timeout = httpx2.TransportError, httpx2.TimeoutException
    library, guarded = httpx2, guarded_httpx2


class AsyncHttpx2(AsyncHttpx, Httpx2):
    pass


class Aiohttp:
    Error, Timeout = aiohttp.ClientError, aiohttp.ServerTimeoutError

    def __init__(self, guard, **settings):
        async def make():
            return aiohttp.ClientSession(middlewares=[middleware], timeout=aiohttp.ClientTimeout())

        middleware, self.runner = GuardedMiddleware(guard, **settings), Loop()
        self.session = self.runner.run(make())

    def send(self, url, method="GET", body=None, timeout=None, **options):
        async def fetch():
            async with self.session.request(method, url, data=as_async(body), **options) as got:
                return SimpleNamespace(status_code=got.status, content=await got.read())

        options["timeout"] = aiohttp.ClientTimeout(sock_read=timeout)
        return self.runner.run(fetch())

    def open(self, url):
        return self.runner.run(self.session.get(url).__aenter__())

    def read(self, response):
        return self.runner.run(response.read())

    def drop(self, response):
        response.close()

    def close(self):
        self.runner.run(self.session.close())
        self.runner.close()


@pytest.fixture
def guard(make_guard):
    return make_guard()


@pytest.fixture(params=[Requests, Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Aiohttp])
def make_client(request, guard):
    with ExitStack() as cleanup:

        def make(guard=guard, **settings):
            client = request.param(guard, **{"backoff": 0, "timeout": 60, **settings})
            cleanup.callback(client.close)
            return client

        yield make


@pytest.fixture
def within(guard):
    """Run a function in a request that has this deadline. Returns or raises what it does."""

    def run(seconds, function, *args, **kwargs):
        def view(environ, start_response):
            try:
                outcome.set_result(function(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)
            start_response("200 OK", [])
            return []

        outcome, headers = Future(), {"X-Request-Timeout-Ms": str(seconds * 1000)}
        call_wsgi(WSGIMiddleware(view, guard), make_environ(headers=headers))
        return outcome.result(0)

    return run


def counts(guard, upstream):
    found = guard.stats()["breakers"][upstream.url]
    return {name: found[name] for name in ("served", "refused", "failed", "state")}
