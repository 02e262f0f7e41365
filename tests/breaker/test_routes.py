"""Route breakers under real servers: hung views open them, and long responses close them."""

import json
from contextlib import ExitStack

import pytest

from tests.support.servers import serve
from tests.support.waiting import wait_until

ASGI = [("uvicorn", "starlette"), ("hypercorn", "starlette"), ("uvicorn", "django_asgi")]
WSGI = [("gunicorn-gthread", "flask"), ("gunicorn-gthread", "django_wsgi")]


def start(kind, app, directory, **options):
    return serve(kind, "tests.breaker.apps:app", directory, workers=1, env={"APP": app}, **options)


def stats(server):
    return json.loads(server.get("/healthz").body)


def enter(server, path):
    """The connection, once its request has passed the breaker."""
    served = stats(server)["served"]
    connection = server.send(path)
    wait_until(lambda: stats(server)["served"] > served)
    return connection


@pytest.mark.parametrize(
    ("kind", "app", "path"),
    [
        ("uvicorn", "django_asgi", "/route/hang"),
        ("uvicorn", "django_asgi", "/route/hang-async"),
        ("uvicorn", "starlette", "/route/hang-in-body"),
    ],
)
def test_clients_that_give_up_on_a_hung_view_open_it(kind, app, path, tmp_path):
    with start(kind, app, tmp_path) as server:
        for _ in range(2):
            enter(server, path).close()
        wait_until(lambda: stats(server)["transitions"]["open"])


@pytest.mark.parametrize(
    ("kind", "options"), [("gunicorn-sync", ["--timeout", 1]), ("uwsgi", ["--harakiri", 1])]
)
def test_server_that_kills_hung_workers_opens_it(kind, options, tmp_path):
    with start(kind, "flask", tmp_path, options=options) as server:
        for _ in range(2):
            server.send("/route/hang").close()
        wait_until(lambda: stats(server)["transitions"]["open"])


@pytest.mark.parametrize(("kind", "app"), ASGI + WSGI)
def test_endless_responses_close_it_and_their_clients_may_leave(kind, app, tmp_path):
    with start(kind, app, tmp_path) as server:
        assert [server.get("/route/fail").status for _ in range(2)] == [500, 500]
        wait_until(lambda: stats(server)["state"] == "half_open")
        with ExitStack() as streams:
            for _ in range(2):
                streams.enter_context(enter(server, "/route/endless"))
            wait_until(lambda: stats(server)["state"] == "closed")
        wait_until(lambda: stats(server)["in_use"] == 0)
        assert (stats(server)["state"], stats(server)["failed"]) == ("closed", 2)
