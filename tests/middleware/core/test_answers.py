"""The headers of a limited route, and the answer to a refusal."""

import time

import pytest

from pyguard import BreakerOpen, Overloaded, RateLimited, Refused, Rule

NONE = Rule("none", rate="0/hour")


def limits(response):
    return {name.lower(): value for name, value in response.headers if "ratelimit" in name.lower()}


def test_refusal_is_a_problem_document(serve):
    client = serve(Rule("one", rate="1/minute"))
    client.get()
    response = client.get()
    assert (response.json["status"], response.json["retry_after"]) == (429, 60)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.headers["Cache-Control"] == "no-store"
    assert response.headers["Content-Length"] == str(len(response.body))
    assert "Access-Control-Allow-Origin" not in response.headers
    head = client.get(method="HEAD")
    assert (head.headers, head.body) == (response.headers, b"")


@pytest.mark.parametrize(("passed", "expected"), [(0, 60), (0.5, 60), (30, 30), (59.6, 1)])
def test_retry_after_is_rounded_up_the_longest_and_enough(serve, clock, passed, expected):
    client = serve(Rule("a", rate="1/10s"), Rule("b", rate="1/minute"), Rule("c", rate="1/20s"))
    client.get()
    clock.advance(passed)
    assert client.get().headers["Retry-After"] == str(expected)
    clock.advance(expected)
    assert client.get().status == 200


@pytest.mark.parametrize("rule", [NONE, Rule("dear", rate="5/hour", cost=6, wait=5)])
def test_no_retry_is_promised_where_none_would_help(serve, rule):
    response = serve(rule).get()
    assert (response.status, response.headers.get("Retry-After")) == (429, None)


def test_retry_after_of_a_503_is_jittered_and_never_early(serve):
    client, refusal = serve(), BreakerOpen(retry_after=4.5)
    waits = {int(client.get(outcome=refusal).headers["Retry-After"]) for _ in range(50)}
    assert len(waits) > 1
    assert 5 <= min(waits) <= max(waits) <= 10


@pytest.mark.parametrize(
    ("kind", "status"), [(RateLimited, 429), (BreakerOpen, 503), (Overloaded, 503), (Refused, 503)]
)
def test_refusal_that_escapes_a_view_is_answered_and_names_nothing(serve, kind, status):
    response = serve().get(outcome=kind("engine is down", name="engine"))
    assert response.status == response.json["status"] == status
    assert b"engine" not in response.body


def test_ietf_headers_list_each_limit_that_applies(serve):
    client = serve(Rule("a", rate="2/minute"), Rule('b"é', path="/b", rate="10/hour"))
    assert limits(client.get("/b")) == {
        "ratelimit-policy": r'"a";q=2;w=60, "b\"%C3%A9";q=10;w=3600',
        "ratelimit": r'"a";a=1;w=30;r=1;t=30, "b\"%C3%A9";a=9;w=360;r=9;t=360',
    }
    client.get()
    assert limits(client.get())["ratelimit"] == '"a";a=0;w=30;r=0;t=30'


@pytest.mark.parametrize("left", [0, 9, 10, 99, 100, 101, 999, 1000, 1234567, 99999999, 10**9])
def test_numbers_in_headers_are_whole_at_any_length(serve, left):
    header = limits(serve(Rule("a", rate="1/second", burst=left + 1)).get())["ratelimit"]
    assert header == f'"a";a={left};w=1;r={left};t=1'


def test_legacy_headers_give_the_tightest_limit(serve):
    client = serve(Rule("a", rate="9/minute"), Rule("b", rate="2/minute"), headers="legacy")
    before, found, after = time.time(), limits(client.get()), time.time()
    assert before + 30 <= int(found.pop("x-ratelimit-reset")) <= after + 31
    assert found == {"x-ratelimit-limit": "2", "x-ratelimit-remaining": "1"}


def test_no_headers_still_says_when_to_retry(serve):
    client = serve(Rule("a", rate="1/minute"), headers="none")
    served, refused = client.get(), client.get()
    assert (limits(served), limits(refused), refused.headers["Retry-After"]) == ({}, {}, "60")


def test_route_without_a_rate_has_no_headers(serve):
    assert limits(serve(Rule("a", path="/a", rate="1/day"), Rule("b", concurrency=1)).get()) == {}


def test_headers_stay_small_however_many_rules_match(serve):
    client = serve(*[Rule(f"rule{n}", rate=f"{200 - n}/minute") for n in range(100)])
    assert limits(client.get())["ratelimit-policy"] == '"rule99";q=101;w=60'


@pytest.mark.parametrize(
    ("status", "headers", "body"),
    [
        (418, {"Retry-After": 7, "Content-Length": "1"}, "é"),
        ("418 Teapot", [(b"retry-after", b"7")], "é".encode()),
    ],
)
def test_on_refusal_replaces_the_answer(serve, status, headers, body):
    seen = []

    def on_refusal(request, refusal):
        seen.append((request.path, type(refusal), refusal.name))
        return status, headers, body

    client = serve(Rule("one", rate="1/day"), on_refusal=on_refusal)
    client.get()
    response = client.get("/a")
    assert (response.status, response.body) == (418, "é".encode())
    assert response.headers.getlist("Retry-After") == ["7"]
    assert response.headers.getlist("Content-Length") == ["2"]
    assert seen == [("/a", RateLimited, "one")]


@pytest.mark.parametrize(
    "result",
    [
        None,
        "no",
        (429, {}),
        (99, {}, ""),
        ("", {}, ""),
        (float("inf"), {}, ""),
        (400, {"A": "b\r\nC: d"}, ""),
        (400, {"A b": "c"}, ""),
        (400, {"A": "☃"}, ""),
        (400, {}, {"a": 1}),
        (400, {}, "\ud800"),
    ],
)
def test_on_refusal_without_a_usable_answer_gets_the_default_one(serve, caplog, result):
    assert serve(NONE, on_refusal=lambda request, refusal: result).get().json["status"] == 429
    assert len(caplog.records) == (result is not None)
