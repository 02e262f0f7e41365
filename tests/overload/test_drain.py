"""A refused client gets its answer, whatever it has yet to send, and does not hold a worker."""

import time
from contextlib import suppress

import pytest

from pyguard.middleware._drain import MOST_BYTES
from tests.overload.service import KINDS, head, next_status, start
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    with start(request.param, tmp_path_factory.mktemp("server")) as server:
        yield server
        assert "Traceback" not in server.log


def upload(size, *, chunked=False, method="POST", **headers):
    if chunked:
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (size, b"x" * size)
        return head("/closed", method, Transfer_Encoding="chunked", **headers), body
    return head("/closed", method, Content_Length=size, **headers), b"x" * size


def status_of(server, parts, method="POST"):
    """As most clients do, it sends everything before it reads."""

    def attempt():  # on a busy machine, this client may be a slow one
        with server.connect() as connection, suppress(ConnectionError):
            for part in parts:
                connection.sendall(part)
            return next_status(connection, method)

    return wait_until(attempt)


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
@pytest.mark.parametrize("chunked", [False, True], ids=["sized", "chunked"])
@pytest.mark.parametrize("size", [10, 60_000, 1 << 20, MOST_BYTES])
def test_unread_body_does_not_cost_the_answer(server, size, chunked, connection):
    assert status_of(server, upload(size, chunked=chunked, Connection=connection)) == 429


def test_head_with_a_body_is_answered(server):
    assert status_of(server, upload(MOST_BYTES, method="HEAD"), "HEAD") == 429


def test_client_that_expects_100_is_answered_whether_or_not_it_waits(server):
    headers, body = upload(MOST_BYTES, Expect="100-continue")
    assert status_of(server, [headers]) == 429
    assert status_of(server, [headers, body]) == 429


@pytest.mark.parametrize("size", [0, 10, 60_000])
def test_connection_that_is_kept_alive_can_be_used_again(server, size):
    with server.connect() as connection:
        connection.sendall(b"".join(upload(size)))
        assert next_status(connection) == 429
        if server.kind in ("gunicorn-sync", "uwsgi"):
            assert connection.recv(1) == b""
        else:
            connection.sendall(head("/patient", "GET"))
            assert next_status(connection) == 200


@pytest.mark.parametrize("size", [0, 1000, 1 << 20, 1 << 30])
@pytest.mark.parametrize("wish", ["close", "keep-alive"])
def test_stalled_client_does_not_hold_the_worker(server, size, wish):
    """Left to itself, gunicorn gives such a client two seconds or five."""

    def is_soon_free():
        with server.connect() as stalled:
            stalled.sendall(head("/closed", Content_Length=size, Connection=wish))
            assert next_status(stalled) == 429
            began = time.monotonic()
            assert server.get("/patient").status == 200
            return time.monotonic() - began < 1.5

    wait_until(is_soon_free)


def test_upload_past_the_bound_is_cut_and_not_left_to_stall(server):
    wish = "close" if server.kind == "uvicorn" else "keep-alive"  # or uvicorn reads it all
    headers, body = upload(4 * MOST_BYTES, Connection=wish)
    for _ in range(30):  # a stall takes a window that is full just then
        with server.connect() as connection:
            connection.settimeout(20)
            connection.sendall(headers)
            with pytest.raises(ConnectionError):
                connection.sendall(body)


def test_rest_of_a_body_is_never_taken_for_a_request(server):
    inner = head("/block/inner", "GET")
    (server.directory / "inner.released").touch()
    with server.connect() as connection:
        connection.sendall(head("/closed", Transfer_Encoding="chunked") + b"%x\r\n" % (1 << 30))
        assert next_status(connection) == 429
        with suppress(ConnectionError):
            for _ in range(200):
                connection.sendall((b"\r\n0\r\n\r\n" + inner) * 2000)
    assert server.get("/patient").status == 200
    assert not (server.directory / "inner.entered").exists()
