import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Request, Response, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import request_response

from pyguard import Overloaded, RateLimited, Refused, Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import limit
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop

FRAGILE = Rule("route", breaker={"min_calls": 1})


@pytest.fixture(params=["added", "wrapped", "wrapped further out"])
def protect(request, make_guard):
    def protect(api, *rules):
        guard = make_guard(*rules)
        if request.param == "added":
            api.add_middleware(ASGIMiddleware, guard=guard)
            return api
        return ASGIMiddleware(api if request.param == "wrapped" else GZipMiddleware(api), guard)

    return protect


def make_api(**options):
    api = FastAPI(**options)

    @api.get("/ok")
    async def ok():
        return {}

    @api.get("/refuse")
    def refuse():
        raise Overloaded(retry_after=1)

    @api.get("/fail")
    async def fail():
        raise KeyError

    @api.post("/upload")
    async def upload(request: Request):
        await request.body()

    @api.websocket("/socket")
    async def socket(socket: WebSocket, accept: bool):
        if accept:
            await socket.accept()
        raise Overloaded

    return api


async def statuses(app, *targets):
    return [(await call_asgi(app, make_scope(target))).status for target in targets]


@in_loop
async def test_routes_of_nested_routers_and_mounts_are_limited(protect):
    api, outer, inner = make_api(), APIRouter(prefix="/a"), APIRouter(prefix="/b")
    inner.get("/c")(lambda: {})
    outer.include_router(inner)
    api.include_router(outer)
    api.mount("/sub", make_api())
    app = protect(api, Rule("two", path=["/a/b/c", "/sub/ok"], rate="2/day"))
    assert await statuses(app, *["/a/b/c", "/sub/ok"] * 2, "/ok") == [200, 200, 429, 429, 200]


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@in_loop
async def test_root_path_of_the_app_is_no_way_round_a_rule(protect):
    app = protect(make_api(root_path="/api"), Rule("one", path="/ok", rate="1/day"))
    assert await statuses(app, "/api/ok", "/api/ok", "/ok") == [200, 429, 429]


@pytest.mark.parametrize("target", ["/refuse", "/sub/refuse"])
@pytest.mark.parametrize("has_http_middleware", [False, True])
@in_loop
async def test_refusal_in_a_view_is_answered(protect, target, has_http_middleware):
    api = make_api()
    api.mount("/sub", make_api())
    if has_http_middleware:
        api.middleware("http")(lambda request, call_next: call_next(request))
    app = protect(api, FRAGILE, Rule("rate", rate="9/day"))
    response = await call_asgi(app, make_scope(target))
    assert (response.status, response.json["status"]) == (503, 503)
    assert [len(response.headers.getlist(name)) for name in ("RateLimit", "Retry-After")] == [1, 1]
    assert await statuses(app, "/ok") == [200]


@in_loop
async def test_apps_own_handler_of_refusals_is_kept(protect):
    api = make_api(exception_handlers={Overloaded: lambda request, error: Response(None, 500)})
    assert await statuses(protect(api), "/refuse") == [500]


@pytest.mark.parametrize(
    ("accept", "sent"),
    [(0, ["http.response.start", "http.response.body"]), (1, ["accept", "close"])],
)
@in_loop
async def test_refusal_in_a_websocket_view_ends_it_in_its_own_terms(protect, accept, sent):
    scope = make_scope(f"/socket?accept={accept}")
    scope |= {"type": "websocket", "extensions": {"websocket.http.response": {}}}
    connection = await Connection({"type": "websocket.connect"}).run(protect(make_api()), scope)
    assert [message["type"].removeprefix("websocket.") for message in connection.sent] == sent


@in_loop
async def test_error_opens_the_breaker_and_a_broken_upload_does_not(protect):
    app = protect(make_api(), FRAGILE)
    with pytest.raises(ClientDisconnect):
        await Connection({"type": "http.disconnect"}).run(app, make_scope("/upload", "POST"))
    with pytest.raises(KeyError):
        await statuses(app, "/fail")
    assert await statuses(app, "/ok") == [503]


@in_loop
async def test_background_task_holds_no_slot(protect):
    api, seen = make_api(), []

    async def afterwards():
        seen.extend(await statuses(app, "/ok"))

    @api.get("/later")
    async def later(tasks: BackgroundTasks):
        tasks.add_task(afterwards)

    app = protect(api, Rule("slot", concurrency=1))
    assert (await statuses(app, "/later"), seen) == ([200], [200])


@in_loop
async def test_breaker_can_ignore_the_error_behind_a_500(protect):
    app = protect(make_api(), Rule("a", breaker={"min_calls": 1, "ignore": KeyError}))
    with pytest.raises(KeyError):
        await statuses(app, "/fail")
    assert await statuses(app, "/ok") == [200]


def limited_api(guard, **handlers):
    api = FastAPI(**handlers)
    api.get("/rule")(lambda: {})
    api.get("/dependency", dependencies=[Depends(limit(guard, "1/minute", name="own"))])(lambda: {})
    return api


@pytest.fixture(params=["added", "wrapped", "added outside other middleware"])
def second_answer(request, make_guard):
    async def second_answer(target, handlers, **options):
        guard = make_guard(Rule("rule", path="/rule", rate="1/minute"), **options)
        app = api = limited_api(guard, exception_handlers=handlers)
        if "outside" in request.param:
            api.middleware("http")(lambda request, call_next: call_next(request))
        if request.param == "wrapped":
            app = ASGIMiddleware(api, guard)
        else:
            api.add_middleware(ASGIMiddleware, guard=guard)
        assert await statuses(app, target) == [200]
        return await call_asgi(app, make_scope(target))

    return second_answer


def describe(request, error):
    cause = type(error.__cause__ or error).__name__
    return JSONResponse([request.url.path, isinstance(error, HTTPException), cause], 429)


async def describe_async(request, error):
    return describe(request, error)


@pytest.mark.parametrize("target", ["/rule", "/dependency"])
@pytest.mark.parametrize("handler", [describe, describe_async])
@pytest.mark.parametrize("kind", [RateLimited, Refused, 429, HTTPException])
@in_loop
async def test_handler_gets_each_refusal_and_keeps_the_headers(
    second_answer, target, handler, kind
):
    response = await second_answer(target, {kind: handler})
    assert response.json == [target, kind in (429, HTTPException), "RateLimited"]
    assert response.headers.getlist("Retry-After") == ["60"]
    assert response.headers.getlist("Cache-Control") == ["no-store"]
    assert [";a=0;" in line for line in response.headers.getlist("RateLimit")] == [True]


@pytest.mark.parametrize("target", ["/rule", "/dependency"])
@pytest.mark.parametrize("handlers", [{}, {Exception: describe}, {429: lambda *_: 1 / 0}])
@in_loop
async def test_default_answer_is_sent_without_a_handler_that_works(second_answer, target, handlers):
    assert (await second_answer(target, handlers)).json["retry_after"] == 60


@pytest.mark.parametrize("target", ["/rule", "/dependency"])
@in_loop
async def test_on_refusal_comes_before_a_handler_of_all_http_errors(second_answer, target):
    mine = {"on_refusal": lambda *_: (429, {}, "mine")}
    assert (await second_answer(target, {HTTPException: describe}, **mine)).body == b"mine"


@in_loop
async def test_http_error_that_a_view_makes_of_a_refusal_is_kept(protect):
    api = FastAPI()

    @api.get("/")
    async def view():
        raise HTTPException(500) from Overloaded()

    assert await statuses(protect(api), "/") == [500]


@in_loop
async def test_body_over_the_apps_limit_does_not_open_the_breaker(make_guard):
    async def upload(request):
        return Response(await request.body())

    def limited(app):
        async def too_large():
            raise HTTPException(413)

        return lambda scope, receive, send: app(
            scope, too_large if scope["method"] == "POST" else receive, send
        )

    app = ASGIMiddleware(request_response(upload), make_guard(FRAGILE))
    app = ExceptionMiddleware(limited(app))
    refused = await call_asgi(app, make_scope("/", "POST"))
    assert [refused.status, *await statuses(app, "/")] == [413, 200]


@in_loop
async def test_404_that_is_raised_through_a_mounted_guard_does_not_open_the_breaker(make_guard):
    api, router = FastAPI(), APIRouter()
    router.get("/ok")(lambda: {})
    api.mount("/sub", ASGIMiddleware(router, make_guard(FRAGILE)))
    assert await statuses(api, "/sub/nothing", "/sub/ok") == [404, 200]
