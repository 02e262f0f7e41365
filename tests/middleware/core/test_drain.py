"""A refused client gets its answer, whatever it has yet to send, and does not hold a worker."""

import socket
from contextlib import contextmanager, suppress

import pytest

from pyguard.middleware._core.drain import MAX_BYTES
from tests.overload.service import head, next_status
from tests.support.servers import ALL_ASGI_SERVERS, WSGI_SERVERS, serve

KINDS = [*(kind for kind in WSGI_SERVERS if kind != "gunicorn-preload"), *ALL_ASGI_SERVERS]
OPTIONS = {
    "gunicorn-asgi": ["--keep-alive", 60],
    "gunicorn-gevent": ["--keep-alive", 60],
    "gunicorn-gthread": ["--worker-class", "gthread", "--threads", 1, "--keep-alive", 60],
    "gunicorn-sync": ["--timeout", 3600],
    "hypercorn": ["--keep-alive", 60],
    "uvicorn": ["--timeout-keep-alive", 60],
}


@contextmanager
def start(kind, directory, **env):
    """One worker, which runs one request at a time unless it has an event loop."""
    app = f"tests.middleware.core.drain_app:{'asgi' if kind in ALL_ASGI_SERVERS else 'wsgi'}"
    with serve(kind, app, directory, workers=1, env=env, options=OPTIONS.get(kind, ())) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    """It waits for an upload as long as a busy machine may need."""
    with start(request.param, tmp_path_factory.mktemp("server"), DRAIN_SECONDS="120") as server:
        yield server


@pytest.fixture(scope="module", params=KINDS)
def hasty(request, tmp_path_factory):
    """It gives up on an upload as soon as it does by default."""
    with start(request.param, tmp_path_factory.mktemp("server")) as server:
        yield server


def upload(size, *, chunked=False, method="POST", **headers):
    if chunked:
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (size, b"x" * size)
        return head("/closed", method, Transfer_Encoding="chunked", **headers), body
    return head("/closed", method, Content_Length=size, **headers), b"x" * size


def status_of(server, parts, method="POST"):
    """As most clients do, it sends everything before it reads."""
    with server.connect() as connection:
        for part in parts:
            connection.sendall(part)
        if method == "HEAD" and server.kind == "uwsgi":  # it answers once the upload has ended
            connection.shutdown(socket.SHUT_WR)
        return next_status(connection, method)


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
@pytest.mark.parametrize("chunked", [False, True], ids=["sized", "chunked"])
@pytest.mark.parametrize("size", [10, 60_000, 1 << 20, MAX_BYTES])
def test_unread_body_does_not_cost_the_answer(server, size, chunked, connection):
    assert status_of(server, upload(size, chunked=chunked, Connection=connection)) == 429


def test_head_with_a_body_is_answered(server):
    assert status_of(server, upload(MAX_BYTES, method="HEAD"), "HEAD") == 429


def test_client_that_expects_100_and_waits_is_answered(hasty):
    headers, _ = upload(MAX_BYTES, Expect="100-continue")
    assert status_of(hasty, [headers]) == 429


def test_client_that_expects_100_and_does_not_wait_is_answered(server):
    assert status_of(server, upload(MAX_BYTES, Expect="100-continue")) == 429


@pytest.mark.parametrize("size", [0, 10, 60_000])
def test_connection_that_is_kept_alive_can_be_used_again(server, size):
    with server.connect() as connection:
        connection.sendall(b"".join(upload(size)))
        assert next_status(connection) == 429
        if server.kind in ("gunicorn-sync", "uwsgi"):
            assert connection.recv(1) == b""
        else:
            connection.sendall(head("/open", "GET"))
            assert next_status(connection) == 200


@pytest.mark.parametrize("size", [0, 1000, 1 << 30])
@pytest.mark.parametrize("wish", ["close", "keep-alive"])
def test_stalled_client_does_not_hold_the_worker(hasty, size, wish):
    with hasty.connect() as stalled:
        stalled.sendall(head("/closed", Content_Length=size, Connection=wish))
        assert next_status(stalled) == 429
        assert hasty.get("/open").status == 200


def test_upload_past_the_bound_is_cut_and_not_left_to_stall(server):
    wish = "close" if server.kind == "uvicorn" else "keep-alive"  # or uvicorn reads it all
    headers, body = upload(4 * MAX_BYTES, Connection=wish)
    for _ in range(30):  # a stall takes a window that is full just then
        with server.connect() as connection:
            connection.settimeout(20)
            connection.sendall(headers)
            with pytest.raises(ConnectionError):
                connection.sendall(body)


def test_rest_of_a_body_is_never_taken_for_a_request(hasty):
    inner = head("/inner", "GET")
    with hasty.connect() as connection:
        connection.sendall(head("/closed", Transfer_Encoding="chunked") + b"%x\r\n" % (1 << 30))
        assert next_status(connection) == 429
        with suppress(ConnectionError):
            for _ in range(200):
                connection.sendall((b"\r\n0\r\n\r\n" + inner) * 2000)
    assert hasty.get("/open").status == 200
    assert not (hasty.directory / "inner.entered").exists()
