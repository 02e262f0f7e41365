"""A real upstream, and each of the three clients behind one small interface."""

import asyncio
import os
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

import httpx
import pytest
import requests

from pyguard.clients.httpx import AsyncGuardedTransport, GuardedTransport
from pyguard.clients.requests import GuardedAdapter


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
        step = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        step, headers = step if isinstance(step, tuple) else (step, {})
        if step == "hang":
            server.ending.wait()
        if step in ("hang", "drop"):
            self.close_connection = True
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

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = answer

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture
def make_upstream():
    """Each step of a script is a status, one with headers, or a mishap. The last one repeats."""
    with ExitStack() as cleanup:

        def make(*script):
            server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.script, server.seen, server.ending = list(script), [], threading.Event()
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            cleanup.callback(server.shutdown)
            cleanup.callback(server.ending.set)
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

    def __init__(self, guard, **settings):
        transport = GuardedTransport(guard, httpx.HTTPTransport(verify=False), **settings)
        self.client = httpx.Client(transport=transport)
        self.close = self.client.close

    def send(self, url, method="GET", body=None, **options):
        return self.client.request(method, url, content=body, **options)

    def open(self, url):
        return self.client.send(self.client.build_request("GET", url), stream=True)

    def read(self, response):
        return response.read()


class AsyncHttpx(Httpx):
    def __init__(self, guard, **settings):
        inner = httpx.AsyncHTTPTransport(verify=False)
        self.client = httpx.AsyncClient(transport=AsyncGuardedTransport(guard, inner, **settings))
        self.runner = asyncio.Runner()

    def send(self, url, method="GET", body=None, **options):
        async def chunks():
            for chunk in body:
                yield chunk

        content = body if isinstance(body, bytes | None) else chunks()
        return self.runner.run(super().send(url, method, content, **options))

    def open(self, url):
        return self.runner.run(super().open(url))

    def read(self, response):
        return self.runner.run(response.aread())

    def drop(self, response):
        self.runner.run(response.aclose())

    def close(self):
        self.runner.run(self.client.aclose())
        self.runner.close()


@pytest.fixture
def guard(make_guard):
    return make_guard()


@pytest.fixture(params=[Requests, Httpx, AsyncHttpx])
def make_client(request, guard):
    with ExitStack() as cleanup:

        def make(**settings):
            client = request.param(guard, **{"backoff": 0, "timeout": 60, **settings})
            cleanup.callback(client.close)
            return client

        yield make
