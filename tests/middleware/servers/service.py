"""The test's side of apps.py."""

import json
import select
import uuid
from contextlib import contextmanager

from tests.support.servers import ASGI_SERVERS, TIMEOUT, read_answer, serve
from tests.support.waiting import wait_until


def start(kind, directory, **options):
    app = "asgi" if kind in ASGI_SERVERS else "wsgi"
    return serve(kind, f"tests.middleware.servers.apps:{app}", directory, **options)


def stats(server):
    return json.loads(server.get("/open/stats").body)


def enter(server, rule, action, *args, **options):
    """Return a connection whose request has reached the view, and the file that releases it."""
    name = uuid.uuid4().hex
    connection = server.send(f"/{rule}/{action}/{name}", *args, **options)
    wait_until((server.directory / f"{name}.entered").exists)
    return connection, server.directory / f"{name}.released"


@contextmanager
def holding(server, rule):
    connection, released = enter(server, rule, "hold")
    try:
        yield
    finally:
        released.touch()
    assert read_answer(connection).status == 200


def overfill_queue(server, path):
    """Send two requests to a queue of one. Return the first answer, and the other's connection."""
    both = [server.send(path), server.send(path)]
    (answered,), _, _ = select.select(both, [], [], TIMEOUT)
    both.remove(answered)
    return read_answer(answered), both[0]


def wait_for_slot(server, rule):
    wait_until(lambda: server.get(f"/{rule}/").status == 200)
