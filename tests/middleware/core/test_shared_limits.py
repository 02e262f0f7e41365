"""Views that share a limit's name, each with its own cost or condition."""

import asyncio
import itertools

import pytest
from fastapi import APIRouter, Depends, FastAPI
from flask import Blueprint, Flask
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from pyguard import ConfigError
from pyguard.config.published import RULE_DEFAULTS
from pyguard.guard import parts_of
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware._core.view_settings import ViewSettings
from pyguard.middleware.fastapi import default_limit, limit
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

SHARED = {"rate": "100/day", "name": "api"}


def is_marked(request):
    return "X-Marked" in request.headers


def flask_site(guard, views, outer=None, default=None):
    app, blueprint = Flask(__name__), Blueprint("all", __name__)
    fg = FlaskGuard(guard, app)
    for name, stack in views.items():
        view = lambda: "ok"  # noqa: E731
        for own in stack:
            view = fg.limit(**SHARED | own)(view)
        blueprint.add_url_rule(f"/{name}", name, view)
    if outer is not None:
        fg.limit(**SHARED | outer)(blueprint)
    if default is not None:
        fg.default_limit(app, **SHARED | default)
    app.register_blueprint(blueprint)
    return lambda *args, **more: call_wsgi(app, make_environ(*args, **more))


def asgi_client(app, guard):
    app = ASGIMiddleware(app, guard)
    return lambda *args, **more: asyncio.run(call_asgi(app, make_scope(*args, **more)))


def fastapi_site(guard, views, outer=None, default=None):
    def depends(make, *stack):
        return [Depends(make(guard, **SHARED | own)) for own in stack if own is not None]

    app = FastAPI(dependencies=depends(default_limit, default))
    router = APIRouter(dependencies=depends(limit, outer))
    for name, stack in views.items():
        router.get(f"/{name}", dependencies=depends(limit, *stack))(lambda: {})
    app.include_router(router)
    return asgi_client(app, guard)


def starlette_site(guard, views):
    def route(name, limits):
        async def endpoint(request):
            for each in limits:
                await each(request)
            return Response()

        return Route(f"/{name}", endpoint)

    limits = {name: [limit(guard, **SHARED | own) for own in its] for name, its in views.items()}
    return asgi_client(Starlette(routes=list(itertools.starmap(route, limits.items()))), guard)


everywhere = pytest.mark.parametrize("site", [flask_site, fastapi_site, starlette_site])
with_routers = pytest.mark.parametrize("site", [flask_site, fastapi_site])


def left(response):
    """The tokens that remain, the fewest if the name is listed twice; None if it is not listed."""
    items = [each for each in response.headers.get("RateLimit", "").split(",") if each]
    return min((int(each.split(";r=")[1].split(";")[0]) for each in items), default=None)


@everywhere
def test_each_view_pays_its_own_cost_from_one_bucket(make_guard, site):
    get = site(make_guard(), {"a": [{}], "b": [{"cost": 40}], "c": [{"cost": lambda _: 9}]})
    assert [left(get(each)) for each in ("/a", "/b", "/c", "/b")] == [99, 59, 50, 10]
    assert [get(each).status for each in ("/b", "/c")] == [429, 200]


@everywhere
def test_each_view_has_its_own_condition(make_guard, site):
    get = site(make_guard(), {"a": [{"when": is_marked}], "b": [{}]})
    assert [left(get(each)) for each in ("/a", "/b")] == [None, 99]
    assert left(get("/a", headers={"X-Marked": "1"})) == 98


@everywhere
def test_any_other_difference_is_an_error_that_names_the_setting(make_guard, site):
    with pytest.raises(ConfigError, match=r"other settings \(burst\).*only in cost and when"):
        site(make_guard(), {"a": [{"cost": 2}], "b": [{"cost": 3, "burst": 5}]})


@everywhere
@pytest.mark.parametrize(
    ("stack", "costs"),
    [
        ([{"cost": 5}, {"cost": 5}], [5, 5]),
        ([{}, {"cost": 1, "when": None}], [1, 1]),
        ([{}, {"cost": 5}], [6, 6]),
        ([{}, {"cost": 5, "when": is_marked}], [1, 6]),
    ],
)
def test_limits_of_one_view_add_up_unless_they_are_the_same(make_guard, site, stack, costs):
    get = site(make_guard(), {"a": stack})
    plain, marked = left(get("/a")), left(get("/a", headers={"X-Marked": "1"}))
    assert [100 - plain, plain - marked] == costs


@with_routers
def test_views_cost_adds_to_its_routers_and_a_refusal_returns_both(make_guard, site):
    get = site(make_guard(), {"a": [], "b": [{"cost": 60}]}, outer={})
    assert [left(get("/b")), get("/b").status, left(get("/a"))] == [39, 429, 38]


@with_routers
def test_views_cost_replaces_that_of_the_default(make_guard, site):
    get = site(make_guard(), {"a": [], "b": [{"cost": 60}]}, default={})
    assert [left(get("/b")), left(get("/a"))] == [40, 39]


@everywhere
def test_stacked_limits_hold_one_slot_and_are_counted_and_listed_once(make_guard, site):
    guard, slots = make_guard(), {"concurrency": 1, "concurrency_per_key": 1, "breaker": True}
    get = site(guard, {"a": [slots, slots | {"cost": 5}]})
    for remaining in (94, 88):
        response = get("/a")
        assert (response.status, left(response)) == (200, remaining)
        assert response.headers["RateLimit"].count("api") == 1
    assert guard.stats()["rules"]["api"]["served"] == 2


@everywhere
def test_stacked_limits_are_both_refunded(make_guard, site):
    free = {"charge_when": lambda status: status != 200}
    get = site(make_guard(), {"a": [free, free | {"cost": 5}]})
    assert [left(get("/a")), left(get("/a"))] == [94, 94]


@everywhere
@pytest.mark.parametrize(("change", "costs"), [("", [2, 30]), ("cost = 7", [7, 7])])
def test_published_change_keeps_each_views_cost_unless_it_has_one(make_guard, site, change, costs):
    guard = make_guard()
    get = site(guard, {"a": [{"cost": 2}], "b": [{"cost": 30}], "c": [{"when": is_marked}]})
    guard.publish(f'[[rules]]\nname = "api"\nrate = "500/day"\n{change}')
    first, second = left(get("/a")), left(get("/b"))
    assert ([500 - first, first - second], left(get("/c"))) == (costs, None)


def test_manifest_has_what_the_views_share_in_whatever_order_they_register(make_guard):
    views = {"a": [{"cost": 2}], "b": [{"cost": 3, "when": is_marked}], "c": [{"cost": 2}]}
    for order in itertools.permutations(views):
        guard = make_guard(name="".join(order))
        starlette_site(guard, {name: views[name] for name in order})
        assert parts_of(guard).manifest.read()["views"] == {"api": SHARED}


def test_worker_with_another_order_of_views_keeps_their_costs(make_guard, state_dir):
    views = {"a": [{"cost": 2}], "b": [{"cost": 30}]}
    guards = [make_guard(state_dir=state_dir) for _ in range(2)]
    sites = flask_site(guards[0], views), flask_site(guards[1], dict(reversed(views.items())))
    guards[0].publish('[[rules]]\nname = "api"\nrate = "500/day"')
    assert [left(get(each)) for get in sites for each in ("/a", "/b")] == [498, 468, 466, 436]


def test_type_checkers_know_every_setting_of_a_rule():
    assert {*RULE_DEFAULTS} - {*ViewSettings.__annotations__} == {
        "rate",
        "priority",
        "max_wait",
        "deadline",
    }
