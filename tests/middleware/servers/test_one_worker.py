import os
import select
import socket

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.middleware.servers import service
from tests.support.servers import TIMEOUT, read_answer
from tests.support.waiting import wait_until


@pytest.fixture
def start(tmp_path):
    return lambda kind, **options: service.start(kind, tmp_path, workers=1, **options)


@pytest.mark.parametrize("kind", ["gunicorn-gevent", "uvicorn"])
def test_waiters_do_not_block_their_worker(start, kind):
    with start(kind) as server:
        assert server.get("/paced/").status == 200
        refused, for_token = service.overfill_queue(server, "/paced/")
        assert refused.status == 429
        with for_token, service.holding(server, "line"):
            refused, for_slot = service.overfill_queue(server, "/line/")
            assert refused.status == 503
            assert server.get("/daily/").status == 200
            assert select.select([for_token, for_slot], [], [], 0)[0] == []
        assert read_answer(for_slot).status == 200


def test_asgi_waiter_that_leaves_gives_up_its_place(start):
    with start("uvicorn") as server:
        with service.holding(server, "line"):
            service.overfill_queue(server, "/line/")[1].close()
            for _ in range(3):  # turns of the one event loop, in which it sees the client go
                server.get("/healthz")
            _, waiter = service.overfill_queue(server, "/line/")
        assert read_answer(waiter).status == 200
        assert service.stats(server)["rules"]["line"]["served"] == 2


# gevent's sockets never use sendfile.
@pytest.mark.parametrize("kind", ["gunicorn-sync", "gunicorn-gthread", "uwsgi"])
def test_file_goes_by_sendfile_and_frees_its_slot(start, tmp_path, kind):
    content = os.urandom(1_000_000)
    (tmp_path / "download").write_bytes(content)
    with start(kind) as server:
        for rule in ("daily", "single"):
            assert server.get(f"/{rule}/file").body == content
        service.wait_for_slot(server, "single")


@pytest.mark.parametrize("kind", ["gunicorn-sync", "uvicorn", "uwsgi"])
@pytest.mark.parametrize(("trusted", "second_client"), [("", 429), ("unix", 200)])
def test_unix_socket_peer_can_be_trusted(start, kind, trusted, second_client):
    with start(kind, unix=True, env={"TRUSTED_PROXIES": trusted}) as server:
        clients = ["203.0.113.1", "203.0.113.1", "203.0.113.2"]
        answers = [server.get("/once/", {"X-Forwarded-For": client}) for client in clients]
        assert [answer.status for answer in answers] == [200, 429, second_client]


@pytest.mark.parametrize("protocol", ["websockets", "websockets-sansio"])
def test_websocket_handshake_is_limited_and_an_open_socket_holds_no_slot(start, protocol):
    def open_socket(path):
        return connect(f"ws://localhost{path}", sock=server.connect(), open_timeout=TIMEOUT)

    with start("uvicorn", options=["--ws", protocol]) as server:
        with open_socket("/once/") as first, open_socket("/single/"), open_socket("/single/"):
            first.send("hello")
            assert first.recv(TIMEOUT) == "hello"
            assert "RateLimit" in first.response.headers
        with pytest.raises(InvalidStatus) as refusal:
            open_socket("/once/")
        response = refusal.value.response
        assert response.status_code == 429
        assert response.headers["Content-Type"] == "application/problem+json"
        assert int(response.headers["Retry-After"]) > 86_000
        assert "Traceback" not in server.log


@pytest.mark.parametrize("protocol", ["websockets", "websockets-sansio"])
def test_rule_for_sockets_holds_a_slot_until_the_socket_closes_or_is_cut(start, protocol):
    def open_socket():
        return connect("ws://localhost/sockets/", sock=server.connect(), open_timeout=TIMEOUT)

    def has_open(count):
        return service.stats(server)["slots"]["rules"]["sockets"]["in_use"] == count

    with start("uvicorn", options=["--ws", protocol]) as server:
        with open_socket() as first, open_socket() as second:
            with pytest.raises(InvalidStatus, match="503"):
                open_socket()
            assert server.get("/sockets/").status == 200
            first.close()
            wait_until(lambda: has_open(1))
            second.socket.shutdown(socket.SHUT_RDWR)
            wait_until(lambda: has_open(0))
        with open_socket(), open_socket():
            assert "Traceback" not in server.log


def test_limits_outlive_the_server(start):
    for expected in (200, 429):
        with start("gunicorn-sync") as server:
            assert server.get("/once/").status == expected
