import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.middleware.servers import service
from tests.support.servers import SERVERS, read_answer
from tests.support.waiting import wait_until


def _worker_of(answer):
    return int(answer.headers["X-Worker"])


def _get_many(server, path, count):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(server.get, [path] * count))


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    with service.start(request.param, tmp_path_factory.mktemp("server")) as server:
        seen = set()

        def all_have_answered():
            seen.update(map(_worker_of, _get_many(server, "/healthz", 32)))
            return len(seen) == 4

        wait_until(all_have_answered, 60)
        yield server


def test_exactly_the_limit_is_served(server):
    answers = _get_many(server, "/daily/", 5000)  # the next token comes after 86 s
    assert Counter(answer.status for answer in answers) == {200: 1000, 429: 4000}
    assert len({_worker_of(answer) for answer in answers}) > 1
    assert service.stats(server)["rules"]["daily"] == {"served": 1000, "refused": 4000, "shadow": 0}


def test_slots_are_the_hosts(server):
    with service.holding(server, "pair"):
        with service.holding(server, "pair"):
            assert {answer.status for answer in _get_many(server, "/pair/", 50)} == {503}
        service.wait_for_slot(server, "pair")


def test_queue_is_the_hosts_and_its_waiter_gets_the_freed_slot(server):
    with service.holding(server, "line"):
        refused, waiter = service.overfill_queue(server, "/line/")
        assert refused.status == 503
        assert {answer.status for answer in _get_many(server, "/line/", 20)} == {503}
    assert read_answer(waiter).status == 200


def test_route_breaker_opens_for_every_worker(server):
    wait_until(lambda: server.get("/failing/fail").status == 503)
    assert {answer.status for answer in _get_many(server, "/failing/", 50)} == {503}


@pytest.mark.parametrize(
    ("action", "headers", "body"),
    [
        ("stream", {}, b""),
        ("upload", {"Content-Length": 1_000_000}, b"x" * 2000),
        ("upload", {"Transfer-Encoding": "chunked"}, b"ffff\r\n" + b"x" * 2000),
    ],
    ids=["stream", "upload", "chunked-upload"],
)
def test_client_that_leaves_frees_its_slot_and_is_no_failure(server, action, headers, body):
    for _ in range(3):
        connection, _ = service.enter(server, "fragile", action, headers, method="POST", body=body)
        connection.close()
        service.wait_for_slot(server, "fragile")
    breaker = service.stats(server)["breakers"]["fragile"]
    assert (breaker["failed"], breaker["state"]) == (0, "closed")


def test_killed_workers_slot_comes_back(server):
    connection, released = service.enter(server, "single", "hold")
    with connection:
        assert server.get("/single/").status == 503
        os.kill(int(released.with_suffix(".entered").read_text()), signal.SIGKILL)
        service.wait_for_slot(server, "single")
