"""Which views share a bucket, and what the buckets are called."""

import asyncio
import dis
import functools
import itertools
import re
import sys
from types import SimpleNamespace

import pytest
from fastapi import APIRouter, Depends, FastAPI, Request
from flask import Blueprint, Flask, g, request
from flask.views import MethodView, View
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from pyguard import Guard
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import default_limit, limit
from pyguard.middleware.flask import FlaskGuard
from pyguard.testing import FakeClock
from tests.support.clients import call_asgi, make_scope


class Client:
    """Starlette's own needs an httpx of its age, which the oldest FastAPI does not get."""

    def __init__(self, app):
        self.app = app

    def get(self, target):
        answer = asyncio.run(call_asgi(self.app, make_scope(target)))
        return SimpleNamespace(status_code=answer.status)


def statuses(client, *targets):
    return [client.get(target).status_code for target in targets]


def names(guard):
    return sorted(guard.stats()["rules"])


def in_a_loop(app, limit, order):
    for name in order:

        @app.get(f"/{name}", endpoint=name)
        @limit()
        def view():
            return "ok"


def with_one_decorator(app, limit, order):
    shared = limit()
    for name in order:
        app.get(f"/{name}", endpoint=name)(shared(lambda: "ok"))


def above_the_route(app, limit, order):
    for name in order:
        limit()(app.get(f"/{name}", endpoint=name)(lambda: "ok"))


def as_partials(app, limit, order):
    view = limit()(lambda text: text)
    for name in order:
        app.add_url_rule(f"/{name}", name, functools.partial(view, name))


def as_methods_of_objects(app, limit, order):
    class Page:
        @limit()
        def show(self):
            return "ok"

    for name in order:
        app.add_url_rule(f"/{name}", name, Page().show)


def as_view_twice(app, limit, order):
    @limit()
    class Page(MethodView):
        def get(self):
            return "ok"

    for name in order:
        app.add_url_rule(f"/{name}", view_func=Page.as_view(name))


def inheriting_a_method(app, limit, order):
    class Base(MethodView):
        @limit()
        def get(self):
            return "ok"

    for name in order:
        app.add_url_rule(f"/{name}", view_func=type(name, (Base,), {}).as_view(name))


def overriding_dispatch(app, limit, order):
    base = limit()(type("Base", (View,), {}))
    for name in order:
        page = type(name, (base,), {"dispatch_request": lambda self: "ok"})
        app.add_url_rule(f"/{name}", view_func=page.as_view(name))


def in_a_blueprint_registered_twice(app, limit, order):
    blueprint = Blueprint("pages", __name__)
    blueprint.get("", endpoint="page")(limit()(lambda: "ok"))
    for name in order:
        app.register_blueprint(blueprint, name=name, url_prefix=f"/{name}")


def on_a_blueprint_registered_twice(app, limit, order):
    blueprint = limit()(Blueprint("pages", __name__))
    blueprint.get("", endpoint="page")(lambda: "ok")
    for name in order:
        app.register_blueprint(blueprint, name=name, url_prefix=f"/{name}")


def hidden_by_a_decorator(app, limit, order):
    for name in order:
        view = limit()(lambda: "ok")
        app.get(f"/{name}", endpoint=name)(lambda view=view: view())


def made_for_each_request(app, limit, order):
    for name in order:
        app.get(f"/{name}", endpoint=name)(lambda: limit()(lambda: "ok")())


WAYS = [
    in_a_loop,
    with_one_decorator,
    above_the_route,
    as_partials,
    as_methods_of_objects,
    as_view_twice,
    inheriting_a_method,
    overriding_dispatch,
    in_a_blueprint_registered_twice,
    on_a_blueprint_registered_twice,
    hidden_by_a_decorator,
    made_for_each_request,
]


def make_app(fg, way, order="abc", **settings):
    app = Flask(__name__)
    fg.init_app(app)
    way(app, lambda: fg.limit("1/day", **settings), order)
    return app.test_client()


@pytest.mark.parametrize("key", ["ip", "user"])
@pytest.mark.parametrize("way", WAYS)
def test_flask_views_from_one_piece_of_code_have_a_bucket_each(make_guard, way, key):
    client = make_app(FlaskGuard(make_guard()), way, key=key)
    assert statuses(client, *["/a", "/b", "/c"] * 2) == [200] * 3 + [429] * 3


@pytest.mark.parametrize("way", WAYS)
def test_name_makes_them_share(make_guard, way):
    client = make_app(FlaskGuard(make_guard()), way, name="all")
    assert statuses(client, "/a", "/b", "/c") == [200, 429, 429]


@pytest.mark.parametrize("way", WAYS)
def test_workers_agree_whatever_the_order_of_the_loop_and_of_requests(make_guard, state_dir, way):
    one = make_app(FlaskGuard(make_guard(state_dir=state_dir)), way, "abc")
    other = make_app(FlaskGuard(make_guard(state_dir=state_dir)), way, "cab")
    assert statuses(one, "/a") + statuses(other, "/c", "/a") == [200, 200, 429]
    assert statuses(one, "/b", "/c") + statuses(other, "/b") == [200, 429, 429]


@pytest.mark.parametrize("way", WAYS)
def test_factory_gives_the_same_names_each_time(make_guard, way):
    fg = FlaskGuard(make_guard())
    assert statuses(make_app(fg, way), "/a", "/b", "/c") == [200] * 3
    first = names(fg.guard)
    assert statuses(make_app(fg, way), "/c", "/b", "/a") == [429] * 3
    assert names(fg.guard) == first


@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize("one_extension", [False, True])
@pytest.mark.parametrize("target", ["blueprint", "class", "function"])
def test_factory_may_limit_what_is_in_a_module(make_guard, target, one_extension, name):
    class Page(MethodView):
        def get(self):
            return "ok"

    guard, blueprint, view = make_guard(), Blueprint("pages", __name__), Page.as_view("page")
    blueprint.add_url_rule("/", view_func=view)
    shared = FlaskGuard(guard)

    def create_app():
        app, fg = Flask(__name__), shared if one_extension else FlaskGuard(guard)
        decorate = fg.limit("3/day", name=name, key=lambda _: app.name)
        decorate({"blueprint": blueprint, "class": Page, "function": view}[target])
        app.register_blueprint(blueprint)
        fg.init_app(app)
        return app.test_client()

    assert [create_app().get("/").status_code for _ in range(4)] == [200, 200, 200, 429]
    assert len(names(guard)) == 1


def test_work_of_a_factorys_next_app_grows_no_faster_than_its_runs(make_guard):
    fg, blueprint = FlaskGuard(make_guard()), Blueprint("pages", __name__)
    blueprint.get("/")(lambda: "ok")

    def steps_after(runs):
        for _ in range(runs):
            fg.init_app(app := Flask(__name__))
            app.register_blueprint(fg.limit("999/day")(blueprint))
            assert statuses(app.test_client(), "/") == [200]
        fg.exempt(lambda: "ok")  # so that the app is planned again
        steps, before = itertools.count(), sys.gettrace()

        def trace(frame, event, argument):
            next(steps)
            return trace if frame.f_globals["__name__"].startswith("pyguard.") else None

        sys.settrace(trace)
        try:
            app.test_client().get("/")
        finally:
            sys.settrace(before)
        return next(steps)

    assert steps_after(20) * 6 > steps_after(100)


def test_shadow_limit_leaves_the_default_in_force(make_guard):
    guard, app = make_guard(), Flask(__name__)
    fg = FlaskGuard(guard, app)
    fg.default_limit(app, "1/day")
    app.get("/")(fg.limit("9/day", shadow=True)(lambda: "ok"))
    api = FastAPI(dependencies=[Depends(default_limit(guard, "1/day"))])
    api.get("/", dependencies=[Depends(limit(guard, "9/day", shadow=True))])(lambda: {})
    for client in (app.test_client(), Client(ASGIMiddleware(api, guard))):
        assert statuses(client, "/", "/") == [200, 429]


def test_apps_with_other_settings_keep_their_names_whichever_serves_first(make_guard):
    def policies(order):
        fg, clients = FlaskGuard(make_guard()), []
        for count in (1, 2, 3):
            fg.init_app(app := Flask(__name__))
            app.get("/")(fg.limit(f"{count}/day")(lambda: "ok"))
            clients.append(app.test_client())
        return sorted(clients[each].get("/").headers["RateLimit-Policy"] for each in order)

    assert policies([0, 1, 2]) == policies([2, 1, 0])


def test_function_on_two_routes_is_one_view_and_so_is_one_that_another_calls(make_guard):
    app = Flask(__name__)
    view = FlaskGuard(make_guard(), app).limit("2/day")(lambda: "ok")
    app.get("/a")(app.get("/b", endpoint="b")(view))
    app.get("/c", endpoint="c")(lambda: view())
    assert statuses(app.test_client(), "/a", "/b", "/c") == [200, 200, 429]


@pytest.mark.parametrize("place", ["below", "above", "blueprint", "hidden"])
def test_flask_limits_from_one_helper_all_apply(make_guard, place):
    app, blueprint = Flask(__name__), Blueprint("pages", __name__)
    fg, view = FlaskGuard(make_guard(), app), lambda: "ok"

    def per(count, seconds):
        return fg.limit(lambda _: f"{count}/{seconds}s")

    if place in ("above", "blueprint"):
        blueprint.get("/")(view)
    limited = per(9, 60)(per(2, 3600)(blueprint if place == "blueprint" else view))
    if place in ("below", "hidden"):
        blueprint.get("/")(limited if place == "below" else lambda: limited())
    app.register_blueprint(blueprint)
    client = app.test_client()
    assert statuses(client, "/", "/", "/") == [200, 200, 429]
    assert len(names(fg.guard)) == 2


def test_limit_on_a_class_runs_inside_the_decorators_of_a_subclass(make_guard):
    def log_in(view):
        return functools.wraps(view)(lambda: setattr(g, "user", request.args["as"]) or view())

    app = Flask(__name__)

    class Page(FlaskGuard(make_guard(), app).limit("1/day", key="user")(type("Base", (View,), {}))):
        decorators = (log_in,)

        def dispatch_request(self):
            return "ok"

    app.add_url_rule("/", view_func=Page.as_view("page"))
    assert statuses(app.test_client(), "/?as=ann", "/?as=bob", "/?as=ann") == [200, 200, 429]


def test_rule_published_for_the_shared_name_reaches_each_view(make_guard):
    fg = FlaskGuard(make_guard())
    client = make_app(fg, in_a_loop)
    fg.guard.publish(f'[[rules]]\nname = "view:{__name__}.in_a_loop.<locals>.view"\nrate = "2/day"')
    assert statuses(client, *["/a", "/b"] * 3) == [200] * 4 + [429] * 2


def routes_in_a_loop(make):
    api = FastAPI()
    for name in "ab":
        api.get(f"/{name}/", dependencies=[Depends(make())])(lambda: {})
    return api


def one_function_in_a_loop(make):
    api, handler = FastAPI(dependencies=[Depends(make())]), lambda: {}
    for name in "ab":
        api.get(f"/{name}/")(handler)
    return api


def router_included_twice(make):
    api, router = FastAPI(), APIRouter()
    router.get("/", dependencies=[Depends(make())])(lambda: {})
    for name in "ab":
        api.include_router(router, prefix=f"/{name}")
    return api


def mounted_apps(make):
    api, router = FastAPI(), APIRouter()
    router.get("/", dependencies=[Depends(make())])(lambda: {})
    for name in "ab":
        (inner := FastAPI()).include_router(router)
        api.mount(f"/{name}", inner)
    return api


def awaited_in_a_loop(make):
    def endpoint(limited):
        async def answer(request):
            await limited(request)
            return Response()

        return answer

    return Starlette(routes=[Route(f"/{name}/", endpoint(make())) for name in "ab"])


def awaited_and_made_for_each_request(make):
    async def answer(request):
        await make()(request)
        return Response()

    return Starlette(routes=[Route(f"/{name}/", answer) for name in "ab"])


@pytest.mark.parametrize(
    "way",
    [
        routes_in_a_loop,
        one_function_in_a_loop,
        router_included_twice,
        mounted_apps,
        awaited_in_a_loop,
        awaited_and_made_for_each_request,
    ],
)
def test_fastapi_routes_from_one_piece_of_code_have_a_bucket_each(make_guard, way):
    guard = make_guard()
    one, other = (
        Client(ASGIMiddleware(way(lambda: limit(guard, "1/day")), guard)) for _ in range(2)
    )
    found = statuses(one, "/a/", "/b/", "/a/") + statuses(other, "/b/", "/a/")
    assert found == [200, 200] + [429] * 3
    assert len(names(guard)) == 2


def test_fastapi_limits_from_one_helper_all_apply(make_guard):
    guard, api = make_guard(), FastAPI()

    def per(count, seconds):
        return Depends(limit(guard, lambda _: f"{count}/{seconds}s"))

    api.get("/", dependencies=[per(9, 60), per(2, 3600)])(lambda: {})
    assert statuses(Client(ASGIMiddleware(api, guard)), "/", "/", "/") == [200, 200, 429]


def test_code_that_names_no_limit_is_not_disassembled(make_guard, monkeypatch):
    guard, api = make_guard(), FastAPI()

    @api.get("/", dependencies=[Depends(limit(guard, "1/day"))])
    async def endpoint():
        return {"names": names(guard)}

    read = []
    monkeypatch.setattr(dis, "get_instructions", lambda *args, **_: read.append(args) or ())
    assert statuses(Client(ASGIMiddleware(api, guard)), "/", "/") == [200, 429]
    assert not read


def test_limit_that_only_some_requests_await_leaves_the_default_in_force(make_guard):
    guard = make_guard()
    api = FastAPI(dependencies=[Depends(default_limit(guard, "2/day"))])
    exports = limit(guard, "1/day")

    @api.get("/")
    async def report(request: Request):
        if request.url.query:
            await exports(request)

    client = Client(ASGIMiddleware(api, guard))
    assert statuses(client, "/?export", "/?export", "/", "/") == [200, 429, 200, 429]


def test_route_that_is_added_later_gets_its_limit(make_guard):
    guard = make_guard()
    api = FastAPI(dependencies=[Depends(limit(guard, "1/day"))])
    client = Client(ASGIMiddleware(api, guard))
    for name in "ab":
        api.get(f"/{name}")(lambda: {})
        assert statuses(client, f"/{name}", f"/{name}") == [200, 429]


def test_workers_agree_on_limits_that_only_some_requests_await(make_guard, state_dir):
    def worker():
        guard = make_guard(state_dir=state_dir)
        plans = {"free": limit(guard, "1/day"), "paid": limit(guard, "1/hour")}

        async def endpoint(request):
            await plans[request.url.query](request)
            return Response()

        return Client(ASGIMiddleware(Starlette(routes=[Route("/", endpoint)]), guard))

    found = statuses(worker(), "/?free", "/?paid") + statuses(worker(), "/?paid", "/?free")
    assert found == [200, 200, 429, 429]


@pytest.mark.parametrize("rate", ["9/day", "9/day; 5/hour", lambda _: "9/day"])
def test_headers_do_not_tell_clients_of_modules_and_functions(make_guard, rate):
    app = Flask(__name__)
    fg = FlaskGuard(make_guard(), app)

    @app.get("/")
    @fg.limit(rate)
    @fg.limit(rate)
    def secret_report():
        return "ok"

    headers = app.test_client().get("/").headers
    assert not re.search("secret_report|test_view_names", str(headers))
    for header in ("RateLimit", "RateLimit-Policy"):
        listed = re.findall('"(.*?)"', headers[header])
        assert len(set(listed)) == len(listed) >= 2
    stored = f"view:{__name__}.{secret_report.__qualname__}"
    assert names(fg.guard) == [stored, f"{stored}#2"]


@given(
    st.lists(st.text(min_size=1, max_size=300), min_size=2, max_size=5, unique=True),
    st.text("fé", min_size=1, max_size=250),
)
def test_any_endpoints_and_function_names_give_each_view_a_name(endpoints, function_name):
    app, guard = Flask(__name__, static_folder=None), Guard("t", clock=FakeClock(), max_keys=100)
    fg = FlaskGuard(guard, app)
    for number, endpoint in enumerate(endpoints):

        def view():
            return "ok"

        view.__name__ = view.__qualname__ = function_name
        app.get(f"/{number}", endpoint=endpoint)(fg.limit("1/day")(view))
    try:
        targets = [f"/{number}" for number in range(len(endpoints))]
        assert set(statuses(app.test_client(), *targets)) == {200}
        assert len(names(guard)) == len(endpoints)
    finally:
        guard.close()


FLASK_SERVICE = """
from flask import Blueprint, Flask
from flask.views import MethodView
from pyguard.middleware.flask import FlaskGuard

app = Flask("shop")
fg = FlaskGuard(guard, app)

def plain(): return "ok"
def stacked(): return "ok"
def twice(): return "ok"
app.get("/0")(fg.limit("1/day")(plain))
app.get("/1")(fg.limit("1/day", key="user")(fg.limit("5/hour")(stacked)))
fg.limit("1/day")(app.get("/2", endpoint="z")(lambda: "ok"))
app.get("/3", endpoint="y")(fg.limit("1/day")(lambda: "ok"))
app.get("/4", endpoint="x")(fg.limit("1/day")(twice))
app.get("/5", endpoint="w")(fg.limit("1/day")(twice))
for number in (7, 6):
    app.get(f"/{number}", endpoint=str(number))(fg.limit(f"1/{number}d")(lambda: "ok"))

class Page(MethodView):
    def get(self): return "ok"

@fg.limit("1/day")
class Base(Page): pass

class Method(MethodView):
    @fg.limit("1/day")
    def get(self): return "ok"

class Listed(Page):
    decorators = [fg.limit("1/day")]

app.add_url_rule("/8", view_func=type("Heir", (Base,), {}).as_view("heir"))
app.add_url_rule("/9", view_func=Method.as_view("method"))
app.add_url_rule("/10", view_func=Listed.as_view("listed"))
app.add_url_rule("/11", view_func=fg.limit("1/day")(Page.as_view("second")))
app.add_url_rule("/12", view_func=fg.limit("1/day")(Page.as_view("first")))
blueprint = fg.limit("1/day")(Blueprint("api", "shop"))
blueprint.get("/13", endpoint="inner")(lambda: "ok")
app.register_blueprint(blueprint, name="renamed")
def hidden(): return "ok"
limited = fg.limit("1/day")(hidden)
app.get("/14", endpoint="hidden")(lambda: limited())
client, routes = app.test_client(), 15
"""

FASTAPI_SERVICE = """
import asyncio, httpx, types
from fastapi import APIRouter, Depends, FastAPI, Request
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import limit

api, router = FastAPI(), APIRouter(dependencies=[Depends(limit(guard, "1/day"))])
def plain(): return {}
def stacked(): return {}
def twice(): return {}
router.get("/0")(plain)
router.get("/1", dependencies=[Depends(limit(guard, "5/hour"))])(stacked)
api.include_router(router)
api.get("/3", dependencies=[Depends(limit(guard, "1/day"))])(lambda: {})
api.get("/2", dependencies=[Depends(limit(guard, "1/day"))])(lambda: {})
api.get("/5", dependencies=[Depends(limit(guard, "1/day"))])(twice)
api.get("/4", dependencies=[Depends(limit(guard, "1/day"))])(twice)
second = limit(guard, "1/day")
first = limit(guard, "5/hour")

@api.get("/6")
async def awaits(request: Request):
    await first(request)
    await second(request)

transport = httpx.ASGITransport(ASGIMiddleware(api, guard))
get = httpx.AsyncClient(transport=transport, base_url="http://localhost").get
client, routes = types.SimpleNamespace(get=lambda path: asyncio.run(get(path))), 7
"""

_SERVE = """
def serve(number):
    "The status, and the names of the limits that counted the request."
    before = guard.stats()["rules"]
    status = client.get(f"/{number}").status_code
    after = guard.stats()["rules"].items()
    return status, sorted(n for n, now in after if any(now.values()) and now != before.get(n))
"""


@pytest.mark.parametrize("service", [FLASK_SERVICE, FASTAPI_SERVICE], ids=["Flask", "FastAPI"])
def test_views_keep_the_names_and_buckets_of_the_last_release(released, make_guard, service):
    code = f"__name__ = 'shop'\n{service}{_SERVE}"
    released.run(f"guard = Guard('test', max_keys=1000)\n{code}")
    old = released.eval("[serve(number) for number in range(routes)]")
    exec(code, scope := {"guard": make_guard(clock=None)})
    new = [scope["serve"](number) for number in range(scope["routes"])]
    assert [status for status, _ in old + new] == [200] * len(old) + [429] * len(old)
    assert all(now and set(now) <= set(then) for (_, then), (_, now) in zip(old, new, strict=True))
    assert names(scope["guard"]) == sorted(itertools.chain(*(its for _, its in old)))
