"""The test's side of apps.py."""

import http.client
import time
import uuid
from contextlib import closing, contextmanager

from tests.support.servers import ALL_ASGI_SERVERS, read_answer, serve
from tests.support.waiting import wait_until

MAX_WAIT = 0.5
KINDS = ["gunicorn-sync", "gunicorn-gthread", "gunicorn-gevent", "uwsgi", "uvicorn"]
KEEPING_ALIVE = ["gunicorn-gthread", "gunicorn-gevent", "uvicorn"]
EVERY_KIND = [*KINDS, "waitress", "granian-wsgi", "granian-asgi", "gunicorn-asgi", "hypercorn"]
_ONE_THREAD = {
    "gunicorn-gthread": ["--worker-class", "gthread", "--threads", 1],
    "waitress": ["--threads=1"],
    "granian-wsgi": ["--blocking-threads", 1],
}


def start(kind, directory, workers=1, **options):
    """Each worker runs one request at a time, unless it has an event loop."""
    app = f"tests.overload.apps:{'asgi' if kind in ALL_ASGI_SERVERS else 'wsgi'}"
    threads = _ONE_THREAD.get(kind, [])
    keep_alive = {"gunicorn": ["--keep-alive", 60], "uvicorn": ["--timeout-keep-alive", 60]}
    extra = threads + keep_alive.get(kind.split("-")[0], [])
    return serve(kind, app, directory, workers=workers, options=extra, **options)


@contextmanager
def blocked(server):
    name = uuid.uuid4().hex
    connection = server.send(f"/block/{name}")
    wait_until((server.directory / f"{name}.entered").exists)
    try:
        yield
    finally:
        (server.directory / f"{name}.released").touch()
    assert read_answer(connection).status == 200


def outlast_max_wait():
    """The kernel measures ages, and its clock cannot be injected."""
    time.sleep(0.7)


def next_status(connection, method="GET"):
    """Read an answer, and leave the connection open."""
    with closing(http.client.HTTPResponse(connection, method=method)) as response:
        response.begin()
        response.read()
        return response.status


def head(path, method="POST", **headers):
    fields = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *fields, "", ""]).encode()
