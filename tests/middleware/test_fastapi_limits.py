from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, WebSocket
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from pyguard import ConfigError, Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import limit, native_request
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop


def current_user(user: Annotated[str, Header()] = ""):
    if not user:
        raise HTTPException(401)
    return {"id": user}


def make_api(guard, *dependencies):
    api, router = FastAPI(), APIRouter(dependencies=[Depends(each) for each in dependencies])

    @router.get("/a")
    def a():
        return {}

    @router.get("/b/{id}")
    async def b(id: int):
        return {"id": 1 / id}

    @router.post("/upload")
    async def upload(request: Request):
        await request.body()

    @router.websocket("/socket")
    async def socket(socket: WebSocket):
        await socket.accept()

    api.include_router(router)
    if guard:
        api.add_middleware(ASGIMiddleware, guard=guard)
    return api


async def statuses(app, *targets, **request):
    return [(await call_asgi(app, make_scope(each, **request))).status for each in targets]


async def as_users(app, *users):
    return [(await statuses(app, "/a", headers={"User": user}))[0] for user in users]


@in_loop
async def test_limit_by_address_comes_before_the_user_and_one_by_user_after(make_guard):
    guard = make_guard()
    api = make_api(guard, limit(guard, "4/day"), limit(guard, "1/day", user=current_user))
    assert await as_users(api, "ann", "", "ann", "bob", "cy", "") == [200, 401, 429, 200, 200, 429]


@pytest.mark.parametrize(("name", "second"), [(None, 200), ("both", 429)])
@in_loop
async def test_each_route_has_a_bucket_unless_the_limit_is_named(make_guard, name, second):
    guard = make_guard()
    api = make_api(guard, limit(guard, "1/day", name=name))
    assert await statuses(api, "/a", "/b/1", "/b/2") == [200, second, 429]


@in_loop
async def test_limit_joins_its_request_through_mounts_and_copies_of_the_scope(make_guard):
    guard = make_guard(Rule("outer", rate="9/day"), exempt=["/a"])
    inner, outer = make_api(None, limit(guard, "1/day", concurrency=1)), FastAPI()
    outer.mount("/sub", inner)
    inner.add_middleware(lambda app: lambda scope, *rest: app(dict(scope), *rest))
    app = ASGIMiddleware(outer, guard)
    assert await statuses(app, "/sub/a") == [200]
    refused = await call_asgi(app, make_scope("/sub/a"))
    (line,) = refused.headers.getlist("RateLimit")
    assert (refused.status, line[:12], line.count('"view-')) == (429, '"outer";a=8;', 1)


@in_loop
async def test_callable_can_read_the_path_parameters(make_guard):
    guard = make_guard()
    by_id = limit(guard, "1/day", key=lambda request: native_request(request).path_params["id"])
    assert await statuses(make_api(guard, by_id), "/b/1", "/b/2", "/b/1") == [200, 200, 429]


@in_loop
async def test_key_may_be_a_parameter_of_the_route(make_guard):
    guard = make_guard()
    api = make_api(guard, limit(guard, "1/day", key="param:id"))
    assert await statuses(api, "/b/1", "/b/2", "/b/01", "/b/1.0") == [200, 200, 429, 429]


@in_loop
async def test_workers_agree_on_names_whichever_route_they_serve_first(make_guard, state_dir):
    async def worker(*targets):
        guard, api, router = make_guard(state_dir=state_dir), FastAPI(), APIRouter()
        for path, rate in (("/a", "1/day"), ("/b", "1/hour")):
            router.get(path, dependencies=[Depends(limit(guard, rate))])(lambda: {})
        api.include_router(router)
        return await statuses(ASGIMiddleware(api, guard), *targets)

    assert await worker("/a", "/b") + await worker("/b", "/a") == [200, 200, 429, 429]


@pytest.mark.parametrize("user", [None, current_user])
def test_limit_on_a_function_that_has_its_route_fails_at_start_up(make_guard, user):
    api = FastAPI()
    with pytest.raises(ConfigError, match="Depends"):
        limit(make_guard(), "1/day", user=user)(api.get("/")(lambda: {}))


@in_loop
async def test_slot_taken_on_an_open_websocket_returns(make_guard):
    guard, api = make_guard(Rule("outer", concurrency=9)), FastAPI()
    one = limit(guard, concurrency=1)

    @api.websocket("/")
    async def socket(socket: WebSocket):
        await socket.accept()
        await one(socket)
        await socket.send_text("in")

    for _ in range(2):
        connection = Connection({"type": "websocket.connect"})
        await connection.run(ASGIMiddleware(api, guard), make_scope() | {"type": "websocket"})
        assert connection.sent[-1].get("text") == "in"


@in_loop
async def test_breaker_of_a_route_sees_its_errors_but_not_broken_uploads(make_guard):
    guard = make_guard()
    api = make_api(guard, limit(guard, name="a", concurrency=1, breaker={"min_calls": 1}))
    with pytest.raises(ClientDisconnect):
        await Connection({"type": "http.disconnect"}).run(api, make_scope("/upload", "POST"))
    with pytest.raises(ZeroDivisionError):
        await statuses(api, "/b/0")
    assert await statuses(api, "/b/1") == [503]


@in_loop
async def test_websocket_handshake_is_limited(make_guard):
    guard = make_guard()
    api, sent = make_api(guard, limit(guard, "1/day")), []
    for _ in range(2):
        scope = make_scope("/socket") | {"type": "websocket"}
        sent += (await Connection({"type": "websocket.connect"}).run(api, scope)).sent
    assert [message["type"] for message in sent] == ["websocket.accept", "websocket.close"]


@in_loop
async def test_starlette_endpoint_awaits_the_limit(make_guard):
    class Backend(AuthenticationBackend):
        async def authenticate(self, connection):
            name = connection.headers["User"]
            return (AuthCredentials(), SimpleUser(name)) if name else None

    guard = make_guard()
    per_user = limit(guard, "1/day", key="user")

    async def endpoint(request):
        await per_user(request)
        return Response()

    layers = [
        Middleware(ASGIMiddleware, guard=guard),
        Middleware(AuthenticationMiddleware, backend=Backend()),
    ]
    app = Starlette(routes=[Route("/a", endpoint)], middleware=layers)
    assert await as_users(app, "ann", "bob", "", "ann", "") == [200, 200, 200, 429, 429]


@in_loop
async def test_limit_without_the_middleware_is_not_ignored(make_guard):
    with pytest.raises(ConfigError, match="ASGIMiddleware"):
        await statuses(make_api(None, limit(make_guard(), "1/day")), "/a")


@pytest.mark.parametrize("settings", [{"key": "usr"}, {"adaptive": True}, {"name": "taken"}])
def test_bad_limit_fails_at_start_up(make_guard, settings):
    with pytest.raises(ConfigError):
        limit(make_guard(Rule("taken", rate="1/day")), "1/day", **settings)
