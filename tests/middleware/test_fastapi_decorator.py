"""``limit`` as a decorator. The annotations here are text, as they are in many apps."""

from __future__ import annotations

import functools
import gc
from collections.abc import AsyncIterator, Iterator
from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, Request, WebSocket
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from pyguard import ConfigError, RateLimited
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import default_limit, document_refusals, limit, native_request
from tests.middleware.test_fastapi_limits import as_users, current_user, statuses
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop


class Item(BaseModel):
    id: int


def guarded(guard, **settings):
    api = FastAPI(**settings)
    api.add_middleware(ASGIMiddleware, guard=guard)
    return api


def passing_on(endpoint):
    @functools.wraps(endpoint)
    async def call(*args, **kwargs):
        return await endpoint(*args, **kwargs)

    return call


async def bare(id: int) -> Item:
    return Item(id=id)


def in_thread(id: int) -> Item:
    return Item(id=id)


async def with_request(request: Request) -> Item:
    return Item(id=request.path_params["id"])


async def with_connection(its: Annotated[HTTPConnection, "a note"]) -> Item:
    return Item(id=its.path_params["id"])


class Service:
    async def method(self, id: int) -> Item:
        return Item(id=id)


ENDPOINTS = [bare, in_thread, with_request, with_connection, passing_on(bare), Service().method]


@pytest.mark.parametrize("settings", [{}, {"wait": "1ms"}, {"user": lambda: "ann"}])
@pytest.mark.parametrize("endpoint", ENDPOINTS)
@in_loop
async def test_endpoint_is_limited_and_otherwise_as_it_was(make_guard, endpoint, settings):
    guard, plain = make_guard(), FastAPI()
    api = guarded(guard)
    api.get("/{id}")(limit(guard, "9/day")(limit(guard, "1/day", **settings)(endpoint)))
    plain.get("/{id}")(functools.wraps(endpoint)(lambda: None))
    first, second = [await call_asgi(api, make_scope("/7")) for _ in range(2)]
    assert (first.status, first.json, second.status) == (200, {"id": 7}, 429)
    assert first.headers["RateLimit"].count('"view-') == 2
    assert "Retry-After" in second.headers
    assert api.openapi() == plain.openapi()


@in_loop
async def test_decorator_counts_only_what_the_dependencies_pass_and_sees_their_user(make_guard):
    def log_in(request: Request, user=Depends(current_user)):  # noqa: B008
        request.state.user = user

    api = guarded(guard := make_guard())
    api.get("/a", dependencies=[Depends(log_in)])(limit(guard, "1/day", key="user")(lambda: {}))
    assert await as_users(api, "", "", "ann", "bob", "ann") == [401, 401, 200, 200, 429]


log_in_calls = []


def counted_user(user: Annotated[str, Header()]):
    log_in_calls.append(user)
    return user


@in_loop
async def test_user_is_found_once_for_the_limit_and_the_endpoint(make_guard):
    api = guarded(guard := make_guard())
    log_in_calls.clear()

    @api.get("/a")
    @limit(guard, "1/day", user=counted_user)
    async def view(user: Annotated[str, Depends(counted_user)]): ...

    assert await as_users(api, "ann", "bob", "ann") == [200, 200, 429]
    assert log_in_calls == ["ann", "bob", "ann"]


@pytest.mark.parametrize("key", ["param:id", lambda it: native_request(it).path_params["id"]])
@in_loop
async def test_key_may_come_from_the_route(make_guard, key):
    api = guarded(guard := make_guard())
    api.get("/{id}")(passing_on(limit(guard, "1/day", key=key)(bare)))
    assert await statuses(api, "/1", "/2", "/1") == [200, 200, 429]


@pytest.mark.parametrize(("settings", "second"), [({}, 200), ({"override_defaults": False}, 429)])
@in_loop
async def test_decorator_replaces_the_default_limit(make_guard, settings, second):
    guard = make_guard()
    api = guarded(guard, dependencies=[Depends(default_limit(guard, "1/day"))])
    api.get("/{id}")(limit(guard, "2/day", **settings)(bare))
    assert await statuses(api, "/1", "/1", "/1") == [200, second, 429]


@in_loop
async def test_either_form_has_the_same_buckets(make_guard, state_dir):
    first, second = make_guard(state_dir=state_dir), make_guard(state_dir=state_dir)
    old, new = guarded(first), guarded(second)
    old.get("/{id}", dependencies=[Depends(limit(first, "1/day"))])(passing_on(bare))
    new.get("/{id}")(limit(second, "1/day")(passing_on(bare)))
    assert await statuses(old, "/1") + await statuses(new, "/1") == [200, 429]


@in_loop
async def test_each_route_of_an_endpoint_has_a_bucket(make_guard):
    api, router = guarded(guard := make_guard()), APIRouter()
    router.get("/{id}")(limit(guard, "1/day")(bare))
    for prefix in ("/v1", "/v2"):
        api.include_router(router, prefix=prefix)
    assert await statuses(api, "/v1/1", "/v2/1", "/v1/1", "/v2/1") == [200, 200, 429, 429]


@in_loop
async def test_limits_are_listed_and_documented_before_their_first_request(make_guard):
    api = guarded(guard := make_guard())
    document_refusals(api, guard)

    @api.get("/a")
    @limit(guard, concurrency=1)
    @limit(guard, "1/day")
    async def view(): ...

    assert await statuses(api, "/other") == [404]
    name = f"view:{__name__}.{view.__qualname__}"
    assert {name, f"{name}#2"} <= guard.stats()["rules"].keys()
    assert api.openapi()["paths"]["/a"]["get"]["responses"].keys() == {"200", "429", "503"}


async def lines() -> AsyncIterator[int]:
    yield 1


def lines_in_thread() -> Iterator[int]:
    yield 1


@pytest.mark.parametrize("endpoint", [lines, lines_in_thread])
@in_loop
async def test_stream_is_refused_before_it_starts(make_guard, endpoint):
    pytest.importorskip("fastapi.sse", reason="older FastAPI has no generator endpoints")
    api = guarded(guard := make_guard())
    api.get("/a")(limit(guard, "1/day")(endpoint))
    first, second = [await call_asgi(api, make_scope("/a")) for _ in range(2)]
    assert (first.status, first.json, second.status) == (200, 1, 429)


@in_loop
async def test_websocket_handshake_is_limited(make_guard):
    api, sent = guarded(guard := make_guard()), []

    @api.websocket("/")
    @limit(guard, "1/day")
    async def socket(socket: WebSocket):
        await socket.accept()

    for _ in range(2):
        connection = Connection({"type": "websocket.connect"})
        await connection.run(api, make_scope() | {"type": "websocket"})
        sent.append(connection.sent[0]["type"])
    assert sent == ["websocket.accept", "websocket.close"]


@in_loop
async def test_refusal_goes_to_the_handler_and_errors_to_the_breaker(make_guard):
    api = guarded(guard := make_guard())
    api.add_exception_handler(RateLimited, lambda *_: Response(status_code=418))
    api.get("/none")(limit(guard, "0/day")(lambda: {}))
    api.get("/bug")(limit(guard, breaker={"min_calls": 1})(lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        await statuses(api, "/bug")
    assert await statuses(api, "/none", "/bug") == [418, 503]


@in_loop
async def test_starlette_functions_and_methods_are_limited(make_guard):
    once = limit(guard := make_guard(), "1/day")

    class Endpoint(HTTPEndpoint):
        @once
        async def get(self, request):
            return Response()

    routes = [Route("/a", once(lambda request: Response())), Route("/b", Endpoint)]
    app = ASGIMiddleware(Starlette(routes=routes), guard)
    assert await statuses(app, "/a", "/b", "/a", "/b") == [200, 200, 429, 429]


@pytest.mark.parametrize("method", ["get", "websocket"])
@pytest.mark.parametrize("make", [FastAPI, APIRouter])
def test_decorator_above_the_route_fails_at_start_up(make_guard, make, method):
    route, once = getattr(make(), method), limit(make_guard(), "1/day")
    with pytest.raises(ConfigError, match="below the route's decorator"):

        @once
        @route("/")
        async def view(): ...


@pytest.mark.parametrize("between", [passing_on, lambda it: passing_on(passing_on(it))])
def test_decorator_above_the_route_fails_with_others_between(make_guard, between):
    api = FastAPI()
    with pytest.raises(ConfigError, match="below the route's decorator"):

        @limit(make_guard(), "1/day")
        @between
        @api.get("/")
        async def view(): ...


def test_one_reference_more_than_a_new_function_has_is_searched_for(make_guard):
    route = BaseRoute()

    def routed(endpoint):
        route.endpoint = endpoint
        return endpoint

    with pytest.raises(ConfigError, match="below the route's decorator"):

        @limit(make_guard(), "1/day")
        @routed
        async def view(): ...


def test_decorator_in_its_place_does_not_search_the_heap(make_guard, monkeypatch):
    searches = []
    monkeypatch.setattr(gc, "get_referrers", lambda *targets: searches.append(targets) or [])

    @limit(make_guard(), "1/day")
    @passing_on
    @limit(make_guard(), "2/day")
    async def view(): ...

    assert searches == []


def test_what_cannot_be_decorated_fails_at_start_up(make_guard):
    with pytest.raises(ConfigError, match="methods of the class"):
        limit(make_guard(), "1/day")(HTTPEndpoint)
    with pytest.raises(ConfigError, match="Depends"):
        default_limit(make_guard(), "1/day")(lambda: {})


@pytest.mark.parametrize("settings", [{}, {"user": current_user}])
@in_loop
async def test_limit_that_gets_no_request_is_not_ignored(make_guard, settings):
    limited = limit(make_guard(), "1/day", **settings)(passing_on(bare))
    with pytest.raises(ConfigError, match=r"without a request|only FastAPI"):
        await limited(id=1)


@in_loop
async def test_decorator_without_the_middleware_is_not_ignored(make_guard):
    api = FastAPI()
    api.get("/a")(limit(make_guard(), "1/day")(lambda: {}))
    with pytest.raises(ConfigError, match="ASGIMiddleware"):
        await statuses(api, "/a")


def refusals_alive():
    return sum(type(each) is RateLimited for each in gc.get_objects())


@in_loop
async def test_refused_request_leaves_nothing_for_the_cycle_collector(make_guard):
    api = guarded(guard := make_guard())
    api.get("/{id}")(limit(guard, "0/day")(passing_on(bare)))
    gc.collect()
    before = refusals_alive()
    gc.disable()
    try:
        assert await statuses(api, "/1", "/1") == [429, 429]
        assert refusals_alive() <= before
    finally:
        gc.enable()
