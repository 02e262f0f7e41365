"""What real servers can tell of a request's wait, and a scale that their workers share."""

import os
import signal
import time

import psutil
import pytest

from tests.overload.service import (
    EVERY_KIND,
    KEEPING_ALIVE,
    KINDS,
    MAX_WAIT,
    blocked,
    head,
    next_status,
    outlast_max_wait,
    start,
)
from tests.support.servers import TIMEOUT, read_answer
from tests.support.waiting import wait_until

SILENCE = "does not say how long"


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    with start(request.param, tmp_path_factory.mktemp("server")) as server:
        yield server
        assert SILENCE not in server.log
        assert "Traceback" not in server.log


def test_request_that_queued_behind_a_blocked_worker_is_shed(server):
    with blocked(server):
        queued = [server.send(path) for path in ("/", "/healthz", "/patient")]
        queued.append(server.send("/", method="POST", body=b"x" * 1000))
        outlast_max_wait()
    answers = [read_answer(connection) for connection in queued]
    assert [answer.status for answer in answers] == [503, 200, 200, 503]
    assert int(answers[0].headers["Retry-After"]) >= 1
    wait_until(lambda: server.get("/").status == 200)


def assert_pause_is_no_queueing(connection, rest):
    """A busy machine can make the request queue in earnest, but only once it is all sent."""
    outlast_max_wait()
    sent_at = time.monotonic()
    connection.sendall(rest)
    assert next_status(connection) == 200 or time.monotonic() - sent_at > MAX_WAIT / 5


@pytest.mark.parametrize("sent_first", [0, 20, -1], ids=["nothing", "some-headers", "most"])
def test_slow_client_is_not_queueing(server, sent_first):
    request = head("/", Content_Length=2) + b"ab"
    with server.connect() as connection:
        connection.sendall(request[:sent_first])
        assert_pause_is_no_queueing(connection, request[sent_first:])


@pytest.mark.parametrize("kind", KEEPING_ALIVE)
def test_idle_connection_is_not_queueing(kind, tmp_path):
    with start(kind, tmp_path) as server, server.connect() as connection:
        connection.sendall(head("/patient", "GET"))
        assert next_status(connection) == 200
        assert_pause_is_no_queueing(connection, head("/", "GET"))


def queue_up(server, **request):
    """The statuses of thirty requests that wait behind a blocked worker."""
    with blocked(server):
        queued = [server.send("/hasty", **request) for _ in range(30)]
        outlast_max_wait()
    return [read_answer(connection).status for connection in queued]


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_every_server_sees_its_queue_and_excuses_a_proxys_clock(kind, unix, tmp_path):
    with start(kind, tmp_path, unix=unix) as server:
        behind = {"X-Request-Start": f"t={time.time() - 500:.3f}"}
        assert [server.get("/minute", behind).status for _ in range(3)] == [200] * 3
        assert 503 in queue_up(server)
        wait_until(lambda: server.get("/hasty").status == 200)
        assert SILENCE not in server.log
        assert "Traceback" not in server.log


@pytest.mark.parametrize("kind", ["gunicorn-sync", "gunicorn-gthread", "uvicorn"])
def test_queue_is_seen_without_linuxs_calls(kind, tmp_path):
    with start(kind, tmp_path, env={"PYGUARD_POSIX": "1"}) as server:
        assert 503 in queue_up(server)
        wait_until(lambda: server.get("/hasty").status == 200)


@pytest.mark.parametrize("kind", ["gunicorn-sync", "gunicorn-gthread", "uwsgi"])
def test_upload_that_is_still_arriving_has_queued_all_the_same(kind, tmp_path):
    with start(kind, tmp_path) as server:
        with blocked(server):
            upload = server.connect()
            upload.sendall(head("/", Content_Length=3) + b"a")
            outlast_max_wait()
            upload.sendall(b"bc")
        assert read_answer(upload).status == 503


def test_workers_share_a_scale_that_outlives_the_one_that_samples(tmp_path):
    def ask():
        pid, scale = server.get("/scale").body.split()
        return int(pid), float(scale)

    def samplers():
        return {int(path.stem) for path in tmp_path.glob("*.sampled")}

    with start("gunicorn-sync", tmp_path, workers=2) as server:
        (tmp_path / "hot").touch()
        wait_until(lambda: ask()[1] == 0.5, TIMEOUT)
        with blocked(server):  # so that both have met a request
            assert ask()[1] == 0.5
        first, killed_at = samplers(), time.monotonic()
        for pid in first:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(psutil.pid_exists, first)))  # or one may yet accept
        wait_until(lambda: samplers() - first or not server.get("/scale"), TIMEOUT)
        assert ask()[1] == 0.5 or time.monotonic() - killed_at > 7  # it lapses after 10 s
        (tmp_path / "hot").unlink()
        wait_until(lambda: ask()[1] == 1, TIMEOUT)
