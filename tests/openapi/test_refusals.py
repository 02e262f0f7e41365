"""What both frameworks' documents say, beside what really happens."""

from contextlib import ExitStack

import pytest

from pyguard import Overload, Rule
from tests.openapi import sites
from tests.openapi.checks import check_answer, described, refusals

PLAIN = {"Retry-After", "Cache-Control"}


@pytest.fixture(params=[sites.fastapi, sites.rest_framework])
def site(request):
    with ExitStack() as stack:
        yield lambda guard, routes, work=lambda: None: stack.enter_context(
            request.param(guard, routes, work)
        )


def test_only_the_routes_and_methods_that_can_be_refused_are_changed(site, make_guard):
    guard = make_guard(
        Rule("login", path="/login", methods="POST", rate="1/hour"),
        Rule("scans", path="/scans/*", concurrency=1),
        Rule("trial", rate="1/hour", shadow=True),
        Rule("sockets", methods="WEBSOCKET", concurrency_per_key=1),
        exempt="/scans/health",
    )
    routes = dict.fromkeys(["/login", "/scans/health", "/scans/{id}", "/about"])
    document, _ = site(guard, routes | {"/report": {"rate": "1/day", "methods": "GET"}})
    assert {name: found for name, found in refusals(document).items() if found} == {
        "POST /login": "429",
        "GET /scans/{id}": "503",
        "POST /scans/{id}": "503",
        "GET /report": "429",
    }


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({"rate": lambda request: "1/day"}, "429"),
        ({"rate": "1/day", "when": lambda request: False}, "429"),
        ({"rate": "1/day", "on_outage": "deny"}, "429 503"),
        ({"rate": "1/day", "adaptive": True}, "429 503"),
        ({"concurrency_per_key": 1}, "429"),
        ({"concurrency": "auto"}, "503"),
        ({"breaker": True}, "503"),
        ({"max_wait": 1}, "503"),
        ({"deadline": 1}, "503"),
        ({"priority": "low"}, ""),
        ({"concurrency": 1, "max_wait": 1, "shadow": True}, ""),
    ],
)
def test_each_setting_gives_its_statuses(site, make_guard, settings, statuses):
    guard = make_guard(Rule("rule", **settings), overload=Overload(None))
    assert refusals(site(guard, {"/a": None})[0])["GET /a"] == statuses


def test_shedding_is_on_every_route_but_the_exempt(site, make_guard):
    guard = make_guard(Rule("all", rate="9/day"), overload=Overload(1), exempt="/health")
    document, get = site(guard, {"/a": None, "/health": {"rate": "0/day"}})
    assert (refusals(document)["GET /a"], refusals(document)["GET /health"]) == ("429 503", "")
    assert get("/health").status == 200
    check_answer(document, "GET /a", get("/a", headers={"X-Request-Timeout-Ms": "0"}))


@pytest.mark.parametrize("style", ["ietf", "legacy", "none"])
@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("on_view", [True, False])
def test_real_429_is_as_described(site, make_guard, style, is_listed, on_view):
    limit = {"rate": "1/day", "headers": is_listed}
    guard = make_guard(*[Rule("all", **limit)] * (not on_view), headers=style)
    document, get = site(guard, {"/a": limit if on_view else None})
    assert get("/a").status == 200
    check_answer(document, "GET /a", get("/a"))
    is_plain = described(document, "GET /a", 429)["headers"].keys() == PLAIN
    assert is_plain == (style == "none" or not is_listed)


def test_429_that_no_wait_can_end_is_as_described(site, make_guard):
    document, get = site(make_guard(Rule("all", rate="0/day")), {"/a": None})
    check_answer(document, "GET /a", get("/a"), may_lack=["retry-after"])


def test_real_503_of_a_breaker_is_as_described(site, make_guard):
    guard = make_guard(Rule("all", breaker=True))
    document, get = site(guard, {"/a": None})
    guard.breaker("all").force("open")
    check_answer(document, "GET /a", get("/a"))


@pytest.mark.parametrize("slots", ["concurrency", "concurrency_per_key"])
def test_real_refusal_for_a_slot_is_as_described(site, make_guard, slots):
    answers = []
    guard = make_guard(Rule("all", rate="9/day", **{slots: 1}))
    document, get = site(guard, {"/a": None}, lambda: answers.append(get("/a")))
    assert get("/a").status == 200
    assert answers[0].status == (503 if slots == "concurrency" else 429)
    check_answer(document, "GET /a", answers[0])


def test_body_of_on_refusal_is_not_guessed(site, make_guard):
    guard = make_guard(Rule("all", rate="0/day"), on_refusal=lambda *_: (429, {}, "no"))
    document, _ = site(guard, {"/a": None})
    assert refusals(document)["GET /a"] == "429"
    assert "content" not in described(document, "GET /a", 429)
    assert "Refusal" not in document.get("components", {}).get("schemas", {})


def test_rule_for_one_value_is_on_the_route_that_serves_it(site, make_guard):
    guard = make_guard(Rule("me", path=["/users/me", "/teams/me", "/ids/me"], rate="0/day"))
    routes = ["/users/me", "/users/{id}", "/teams/{id}", "/ids/{id:int}"]
    document, get = site(guard, dict.fromkeys(routes))
    found = [refusals(document)[f"GET {route.replace(':int', '')}"] for route in routes]
    assert found == ["429", "", "429", ""]
    assert [get(path).status for path in ("/users/me", "/users/7", "/teams/me")] == [429, 200, 429]


def test_placeholder_for_the_rest_of_a_path_meets_longer_patterns(site, make_guard):
    guard = make_guard(Rule("deep", path="/files/a/b", rate="0/day"), exempt="/files/<name>")
    document, get = site(guard, {"/files/{rest:path}": None})
    check_answer(document, "GET /files/{rest}", get("/files/a/b"), may_lack=["retry-after"])


def test_document_is_that_of_the_code_wherever_it_is_made(site, make_guard):
    rule = Rule("all", rate="1/day")
    changed = make_guard(rule)
    changed.publish('[[rules]]\nname = "more"\nconcurrency = 1')
    for guard in changed, make_guard(rule, enabled=False):
        assert refusals(site(guard, {"/a": None})[0])["GET /a"] == "429"
