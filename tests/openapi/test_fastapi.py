"""What is particular to FastAPI's document."""

import copy

import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from pyguard import BreakerOpen, ConfigError, Refused, Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import default_limit, document_refusals, limit
from tests.middleware.core.sites import asgi_client
from tests.openapi.checks import check_answer, described, refusals


def guarded(guard, **settings):
    app = FastAPI(**settings)
    app.add_middleware(ASGIMiddleware, guard=guard)
    document_refusals(app, guard)
    return app


def served(app, path="/openapi.json"):
    return asgi_client(app)(path).json


def test_limits_are_found_wherever_they_are_written(make_guard):
    guard = make_guard(exempt="/openapi.json")
    app, awaited = guarded(guard), limit(guard, concurrency=1)
    router = APIRouter(prefix="/v1", dependencies=[Depends(default_limit(guard, "1/day"))])
    own = Depends(limit(guard, concurrency=1, methods="POST"))
    added = Depends(limit(guard, concurrency=1, override_defaults=False))
    router.get("/own", dependencies=[own])(lambda: None)
    router.post("/own", dependencies=[own])(lambda: None)
    router.get("/added", dependencies=[added])(lambda: None)
    app.include_router(router, prefix="/api")

    def outer(_=added): ...

    @app.get("/awaited")
    async def view(request: Request):
        await awaited(request)

    app.get("/nested", dependencies=[Depends(outer)])(lambda: None)
    app.get("/hidden", dependencies=[added], include_in_schema=False)(lambda: None)
    app.websocket("/socket", dependencies=[added])(view)
    assert refusals(served(app)) == {
        "GET /api/v1/own": "429",
        "POST /api/v1/own": "503",
        "GET /api/v1/added": "429 503",
        "GET /awaited": "503",
        "GET /nested": "503",
    }


def test_what_the_app_has_described_is_kept(make_guard):
    class Refusal(BaseModel):
        reason: str

    def make():
        app = FastAPI()
        app.get("/a", responses={429: {"model": Refusal}})(lambda: None)
        return app

    app, guard = make(), make_guard(Rule("all", rate="9/day", breaker=True))
    document_refusals(app, guard)
    document = copy.deepcopy(app.openapi())
    assert refusals(document) == {"GET /a": "429 503"}
    guard.breaker("all").force("open")
    answer = asgi_client(ASGIMiddleware(app, guard))("/a")
    check_answer(document, "GET /a", answer, may_lack=["ratelimit", "ratelimit-policy"])
    del document["paths"]["/a"]["get"]["responses"]["503"]
    del document["components"]["schemas"]["Refusal2"]
    assert document == make().openapi()


def test_it_extends_the_apps_own_document_and_may_be_repeated(make_guard):
    app, guard = FastAPI(), make_guard(Rule("all", rate="9/day"))
    app.get("/a")(lambda: None)
    usual = app.openapi
    app.openapi = lambda: copy.deepcopy(usual()) | {"x-logo": "ours"}
    document_refusals(app, guard)
    once = app.openapi()
    document_refusals(app, guard)
    assert app.openapi() == once
    assert (refusals(once), once["x-logo"]) == ({"GET /a": "429"}, "ours")


def test_mounted_app_is_matched_by_its_whole_path(make_guard):
    guard = make_guard(Rule("inner", path="/v2/a", rate="1/day"))
    app, inner = FastAPI(), FastAPI()
    for each in app, inner:
        each.get("/a")(lambda: None)
    app.mount("/v2", inner)
    app.add_middleware(ASGIMiddleware, guard=guard)
    document_refusals(app, guard)
    assert refusals(served(app)) == {"GET /a": ""}
    asgi_client(app)("/v2/a")
    check_answer(served(app, "/v2/openapi.json"), "GET /a", asgi_client(app)("/v2/a"))


@pytest.mark.parametrize(
    ("handled", "own"),
    [
        (429, {429}),
        (BreakerOpen, {503}),
        (Refused, {429, 503}),
        (HTTPException, {429, 503}),
        (404, set()),
    ],
)
def test_body_is_described_unless_a_handler_makes_it(make_guard, handled, own):
    guard = make_guard(Rule("all", path="/a", rate="0/day"), Rule("b", path="/b", breaker=True))
    app = guarded(guard)
    app.add_exception_handler(handled, lambda request, error: PlainTextResponse("no", 400))
    guard.breaker("b").force("open")
    for path in "/a", "/b":
        app.get(path)(lambda: None)
    for path, status in ("/a", 429), ("/b", 503):
        assert (asgi_client(app)(path).body == b"no") == (status in own)
        assert ("content" not in described(served(app), f"GET {path}", status)) == (status in own)


def test_head_has_no_body(make_guard):
    app = guarded(make_guard(Rule("all", methods="GET", rate="9/day")))
    app.head("/a")(lambda: None)
    assert "content" not in described(served(app), "HEAD /a", 429)


def test_wrong_arguments_are_named(make_guard):
    with pytest.raises(ConfigError, match="give a FastAPI app and then its guard"):
        document_refusals(make_guard(), FastAPI())
