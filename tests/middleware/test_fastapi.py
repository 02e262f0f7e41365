import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI, Request, Response, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect

from pyguard import Overloaded, Rule
from pyguard.middleware import ASGIMiddleware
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
