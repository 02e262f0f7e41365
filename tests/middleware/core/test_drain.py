"""A refused client gets its answer, whatever it has yet to send, and does not hold a worker."""

import http.client
import ssl
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from pyguard.middleware._core.drain import MAX_BYTES
from tests.overload.service import head, next_status
from tests.support.certificates import self_signed
from tests.support.programs import HOST, reserve_port
from tests.support.servers import ALL_ASGI_SERVERS, WSGI_SERVERS, Server, serve

KINDS = [*(kind for kind in WSGI_SERVERS if kind != "gunicorn-preload"), *ALL_ASGI_SERVERS]
GUNICORNS = ["gunicorn-sync", "gunicorn-gthread", "gunicorn-gevent"]
OPTIONS = {
    "gunicorn-asgi": ["--keep-alive", 60],
    "gunicorn-gevent": ["--keep-alive", 60],
    "gunicorn-gthread": ["--worker-class", "gthread", "--threads", 1, "--keep-alive", 60],
    "gunicorn-sync": ["--timeout", 3600],
    "hypercorn": ["--keep-alive", 60],
    "uvicorn": ["--timeout-keep-alive", 60],
}


@contextmanager
def start(kind, directory, *, unix=False, options=(), **env):
    """One worker, which runs one request at a time unless it has an event loop."""
    app = f"tests.middleware.core.drain_app:{'asgi' if kind in ALL_ASGI_SERVERS else 'wsgi'}"
    options = [*OPTIONS.get(kind, ()), *options]
    with serve(kind, app, directory, workers=1, unix=unix, env=env, options=options) as server:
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


def next_answer(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        response.read()
        return response


def assert_served_during_upload(server, connection, path="/closed", **headers):
    """The only worker serves another client while this one stalls, which then gets its answer."""
    half = bytes(MAX_BYTES // 2)
    connection.sendall(head(path, Content_Length=MAX_BYTES, **headers) + half)
    assert server.get("/open").status == 200
    connection.sendall(half)
    answer = next_answer(connection)
    assert answer.status == 429
    assert answer.will_close
    assert connection.recv(1) == b""


def status_of(server, parts, method="POST"):
    """As most clients do, it sends everything before it reads."""
    with server.connect() as connection:
        for part in parts:
            connection.sendall(part)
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
        answer = next_answer(connection)
        assert answer.status == 429
        # A larger body may be on its way still, and gunicorn then says that it closes.
        closes = server.kind in ("gunicorn-sync", "uwsgi")
        assert closes or size > 10 or not answer.will_close
        if closes or answer.will_close:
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


@pytest.fixture(scope="module", params=[*GUNICORNS, "uwsgi"])
def wsgi_server(request, tmp_path_factory):
    with start(request.param, tmp_path_factory.mktemp("server"), DRAIN_SECONDS="120") as server:
        yield server


@pytest.mark.parametrize("path", ["/closed", "/view"])
@pytest.mark.parametrize("app", ["bare", "flask", "django", "handler"])
def test_worker_is_free_while_a_refused_client_uploads(wsgi_server, app, path):
    with wsgi_server.connect() as connection:
        assert_served_during_upload(wsgi_server, connection, path, X_App=app)


def test_chunk_that_looks_like_the_last_does_not_hold_the_worker(wsgi_server):
    with wsgi_server.connect() as stalled:
        stalled.sendall(head("/closed", Transfer_Encoding="chunked") + b"ff\r\n0\r\n\r\n")
        assert next_status(stalled) == 429
        assert wsgi_server.get("/open").status == 200
        assert stalled.recv(1) == b""


def test_small_chunked_body_keeps_its_connection(wsgi_server):
    with wsgi_server.connect() as connection:
        for _ in range(1 if wsgi_server.kind in ("gunicorn-sync", "uwsgi") else 3):
            connection.sendall(b"".join(upload(10, chunked=True)))
            assert next_status(connection) == 429


@pytest.mark.parametrize("kind", ["gunicorn-sync", "uwsgi"])
def test_worker_is_free_on_a_unix_socket(kind, tmp_path):
    with start(kind, tmp_path, unix=True, DRAIN_SECONDS="120") as server, server.connect() as slow:
        assert_served_during_upload(server, slow)


def test_upload_through_uwsgis_http_router_gets_its_answer(tmp_path):
    with ExitStack() as cleanup:
        address = HOST, reserve_port(cleanup)
        options = ["--socket", tmp_path / "inner", "--http-to", tmp_path / "inner"]
        options += ["--http", "{}:{}".format(*address)]
        with start("uwsgi", tmp_path, options=options, DRAIN_SECONDS="120") as server:
            assert status_of(server._replace(address=address), upload(MAX_BYTES)) == 429


def test_answer_survives_middleware_that_buffers_it(tmp_path):
    with start("gunicorn-sync", tmp_path, DRAIN_SECONDS="120") as server, server.connect() as slow:
        assert_served_during_upload(server, slow, X_App="buffered")


def test_refusal_that_is_closed_late_does_not_end_another_connection(wsgi_server):
    assert status_of(wsgi_server, upload(10, X_App="late")) == 429
    assert status_of(wsgi_server, [head("/open", X_App="late")], "GET") == 200


@pytest.mark.parametrize("kind", [*GUNICORNS, "uvicorn"])
def test_worker_is_free_when_the_server_ends_tls(kind, tmp_path, monkeypatch):
    pem = self_signed(tmp_path, "server", "IP:127.0.0.1")
    context, connect = ssl.create_default_context(cafile=pem), Server.connect
    monkeypatch.setattr(
        Server, "connect", lambda it: context.wrap_socket(connect(it), server_hostname="127.0.0.1")
    )
    prefix = "--ssl-" if kind == "uvicorn" else "--"
    options = [f"{prefix}certfile", pem, f"{prefix}keyfile", pem]
    with start(kind, tmp_path, options=options, DRAIN_SECONDS="120") as server:
        with server.connect() as slow:
            assert_served_during_upload(server, slow, Connection="close")
        with server.connect() as idle:
            idle.sendall(head("/closed", "GET", Connection="close"))
            assert next_status(idle) == 429
            assert server.get("/open").status == 200
        with server.connect() as kept:
            for _ in range(1 if kind == "gunicorn-sync" else 3):
                kept.sendall(b"".join(upload(10)))
                assert next_status(kept) == 429
