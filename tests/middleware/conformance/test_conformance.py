"""One service, written in each framework, gives the same answers under each server."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import WSGI_SERVERS, read_answer, serve
from tests.support.waiting import wait_until

DEPLOYMENTS = [
    *itertools.product(["flask_app:app", "django_app:wsgi"], WSGI_SERVERS),
    *itertools.product(["django_app:asgi", "fastapi_app:app"], ["uvicorn"]),
]
_clients = itertools.count(1)


@pytest.fixture(scope="module", params=DEPLOYMENTS, ids="-".join)
def server(request, tmp_path_factory):
    app, kind = request.param
    directory = tmp_path_factory.mktemp("conformance")
    with serve(kind, f"tests.middleware.conformance.{app}", directory, workers=2) as server:
        yield server


@pytest.fixture
def ask(server):
    """Sends requests from an address that no other test has."""
    address = f"2001:db8:{next(_clients):x}::1"

    def ask(path, headers=None, **more):
        return read_answer(
            server.send(path, {"X-Forwarded-For": address, **(headers or {})}, **more)
        )

    return ask


def left(answer):
    (line,) = answer.headers.get_all("RateLimit")
    items = [item.split(";") for item in line.split(", ")]
    return {name.strip('"'): int(available[2:]) for name, available, *_ in items}


def test_served_answer_gains_only_the_headers(ask):
    answer = ask("/open/a")
    assert (answer.status, answer.body, left(answer)) == (200, b"ok", {"address": 999})
    assert answer.headers.get_all("RateLimit-Policy") == ['"address";q=1000;w=86400']


def test_workers_share_one_count(ask):
    with ThreadPoolExecutor(8) as pool:
        statuses = [answer.status for answer in pool.map(ask, ["/open/five"] * 24)]
    assert sorted(statuses) == [200] * 5 + [429] * 19


def test_refusal_is_a_problem_document_whatever_the_spelling(ask):
    assert ask("/open/item/1").status == 200
    for path in ("/open/item/2", "/open/%69tem/1", "/open//item/1/"):
        answer = ask(path)
        assert (answer.status, left(answer)) == (429, {"address": 999, "item": 0})
        assert answer.headers.get_all("Content-Type") == ["application/problem+json"]
        assert json.loads(answer.body)["retry_after"] == int(answer.headers["Retry-After"]) > 86000
    assert ask("/open/item/1", {"X-Forwarded-For": "198.51.100.1"}).status == 200


def test_refused_head_has_no_body(server):
    with server.send("/open/closed", method="HEAD") as connection:
        sent = b"".join(iter(lambda: connection.recv(4096), b""))
    assert (sent[9:12], sent.partition(b"\r\n\r\n")[2]) == (b"429", b"")


def test_old_request_is_shed_unless_it_is_exempt(ask):
    old = {"X-Request-Start": f"t={time.time() - 300:.3f}"}
    shed, exempt = ask("/open/a", old), ask("/healthz", old)
    assert (shed.status, "Retry-After" in shed.headers) == (503, True)
    assert (exempt.status, "RateLimit" in exempt.headers) == (200, False)


def test_blocked_address_is_refused_unless_the_request_is_exempt(ask):
    blocked = {"X-Forwarded-For": "203.0.113.7"}
    for path in ("/open/a", "/report", "/nowhere"):
        answer = ask(path, blocked)
        assert (answer.status, json.loads(answer.body)["status"]) == (403, 403)
        assert not {"ratelimit", "retry-after"} & {
            name.lower() for name, _ in answer.headers.items()
        }
    assert ask("/open/a", blocked, method="POST", body=b"x" * 1_000_000).status == 403
    assert ask("/healthz", blocked).status == 200


def test_preflight_costs_nothing(ask):
    asks = {"Origin": "https://a.test", "Access-Control-Request-Method": "POST"}
    ask("/open/item/1", asks, method="OPTIONS")
    assert ask("/open/item/1", method="POST").status == 200


def test_limit_of_a_view_counts_only_wrong_passwords(ask):
    users = ["ann", "ann", "ann", "", "", "", "ann"]
    statuses = [ask("/login", {"User": user}, method="POST").status for user in users]
    assert statuses == [200, 200, 200, 401, 401, 429, 429]


def test_limit_by_user_refuses_without_spending_from_the_rules(ask):
    answers = [ask("/report", {"User": user}) for user in ("ann", "ann", "bob")]
    assert [answer.status for answer in answers] == [200, 429, 200]
    assert [left(answer) for answer in answers[1:]] == [
        {"address": 999, "report": 0},
        {"address": 998, "report": 0},
    ]


@pytest.mark.parametrize("path", ["/open/closed", "/report"])
def test_unread_upload_does_not_cost_the_answer(ask, path):
    ask(path)
    assert ask(path, method="POST", body=b"x" * 1_000_000).status == 429


def test_stream_is_not_buffered_and_holds_its_views_slot(server, ask):
    with server.send("/stream") as connection:
        sent = b""
        while b"first" not in sent:
            sent += connection.recv(4096) or pytest.fail(repr(sent))
        assert ask("/stream").status == 503
        (server.directory / "released").touch()
        assert b"last" in b"".join(iter(lambda: connection.recv(4096), b""))
    wait_until(lambda: ask("/stream").body == b"firstlast")


def test_refusal_in_a_view_is_answered_and_an_error_opens_the_breaker(server, ask):
    assert [ask("/refuse").status for _ in range(2)] == [429, 429]
    assert "Traceback" not in server.log
    assert ask("/fail").status == 500
    wait_until(lambda: ask("/refuse").status == 503)
