"""Each view has buckets of its own, and under the name that the last release gave it."""

import gc
import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.csrf import csrf_exempt

from pyguard.middleware.django import limit
from tests.middleware.django import django_project
from tests.middleware.django.django_project import api, middleware_of, ok, on_method, page, statuses
from tests.support.released import RELEASED

# isort: split
from rest_framework.decorators import action, api_view
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.viewsets import ViewSet

configure, connect = django_project.configure, django_project.connect


def once(view):
    return limit("1/day")(view)


def made_by_a_factory(decorator):
    @decorator
    def view(request):
        return HttpResponse("ok")

    return view


def subclasses(base):
    return [type(name, (base,), {}).as_view() for name in ("One", "Two")]


def overriding(base):
    class Child(base):
        def get(self, request):
            return super().get(request)

    return [base.as_view(), Child.as_view()]


def twice(make):
    return [make(), make()]


def without_wraps(view):
    return lambda request: view(request)


TWO_VIEWS = {
    "factory": lambda d: twice(lambda: made_by_a_factory(d)),
    "factory, hidden": lambda d: twice(lambda: without_wraps(made_by_a_factory(d))),
    "factory of classes": lambda d: twice(lambda: d(page()).as_view()),
    "factory of api_views": lambda d: twice(lambda: api_view()(made_by_a_factory(d))),
    "subclasses": lambda d: subclasses(d(page())),
    "async subclasses": lambda d: subclasses(d(page(True))),
    "REST subclasses": lambda d: subclasses(d(api())),
    "inherited method": lambda d: subclasses(on_method(page(), d)),
    "overridden method": lambda d: overriding(on_method(page(), d)),
    "as_view twice": lambda d: twice(d(page()).as_view),
    "on as_view twice": lambda d: list(map(d, twice(page().as_view))),
    "method_decorator": lambda d: twice(method_decorator(d, "get")(page()).as_view),
    "method_decorator, factory": lambda d: twice(
        lambda: method_decorator(d, "dispatch")(page()).as_view()
    ),
}


def two_routes(views):
    return [path(name, view) for name, view in zip("ab", views, strict=True)]


@pytest.mark.parametrize("connect", ["wsgi", "ASGIMiddleware"], indirect=True)
class TestViewsFromOnePieceOfCode:
    @pytest.mark.parametrize("is_shared", [False, True], ids=["helper", "one decorator"])
    @pytest.mark.parametrize("kind", TWO_VIEWS)
    def test_have_a_bucket_each(self, connect, kind, is_shared):
        get = connect(two_routes(TWO_VIEWS[kind](limit("1/day") if is_shared else once)))
        assert statuses(get, "/b", "/a", "/b", "/a") == [200, 200, 429, 429]

    @pytest.mark.parametrize("kind", TWO_VIEWS)
    def test_share_a_bucket_by_name(self, connect, kind):
        get = connect(two_routes(TWO_VIEWS[kind](limit("1/day", name="both"))))
        assert statuses(get, "/b", "/a") == [200, 429]


@pytest.mark.parametrize("kind", ["subclasses", "as_view twice", "method_decorator", "factory"])
@pytest.mark.parametrize("connect", ["wsgi"], indirect=True)
def test_names_do_not_depend_on_the_order_of_requests(connect, make_guard, kind):
    """Two workers on one state file."""
    one = connect(two_routes(TWO_VIEWS[kind](once)), guard=make_guard(clock=None))
    assert statuses(one, "/a") == [200]
    other = connect(two_routes(TWO_VIEWS[kind](once)), guard=make_guard(clock=None))
    assert statuses(other, "/b", "/a") == [200, 429]


hosts = {}


@middleware_of
def by_header(request):
    if found := hosts.get(request.headers.get("Site")):
        request.urlconf = found


@pytest.fixture
def connect_sites(connect, monkeypatch, make_guard):
    """Each view is at "/" in a URLconf of its own, and that of the site "root" is the project's."""

    def connect_sites(root=None, **views):
        for name, view in views.items():
            monkeypatch.setitem(hosts, name, type(name, (), {"urlpatterns": [path("", view)]}))
        guard = make_guard(clock=None)
        get = connect(root, guard=guard, middleware=[f"{__name__}.by_header"])
        return guard, lambda *sites: [get(headers={"Site": site}).status for site in sites]

    return connect_sites


@limit("1/day")
def plain(request):
    return HttpResponse("ok")


@limit("1/day")
class Plain(View):
    def get(self, request):
        return HttpResponse("ok")


@pytest.mark.parametrize("connect", ["wsgi"], indirect=True)
class TestSeveralURLconfs:
    @pytest.mark.parametrize("sites", [("root", "api"), ("www", "api")])
    @pytest.mark.parametrize("kind", ["factory", "factory, hidden", "subclasses", "heirs"])
    def test_views_from_one_piece_of_code_have_a_bucket_each(self, connect_sites, kind, sites):
        def views():
            made = subclasses(Plain) if kind == "heirs" else TWO_VIEWS[kind](once)
            return dict(zip(sites, made, strict=True))

        assert connect_sites(**views())[1](sites[1]) == [200]
        _, other_worker = connect_sites(**views())
        assert other_worker(*sites, sites[0]) == [200, 429, 429]

    def test_each_as_view_has_a_bucket(self, connect_sites):
        _, ask = connect_sites(Plain.as_view(), api=Plain.as_view())
        assert ask("api", "root", "api") == [200, 200, 429]

    def test_one_view_has_one_bucket(self, connect_sites):
        view = made_by_a_factory(once)
        assert connect_sites(view, api=view)[1]("api", "root") == [200, 429]

    def test_name_that_is_unambiguous_stays(self, connect_sites):
        guard, ask = connect_sites(www=plain, api=plain)
        assert ask("api", "www") == [200, 429]
        assert guard.stats()["rules"][f"view:{__name__}.plain"]["refused"] == 1

    def test_limit_that_each_request_makes_is_not_kept(self, connect_sites):
        keys = weakref.WeakSet()

        def view(request):
            keys.add(key := lambda request: "all")
            return limit("2/day", key=key)(lambda request: HttpResponse("ok"))(request)

        _, ask = connect_sites(api=view)
        assert ask("api", "api", "api") == [200, 200, 429]
        while len(keys) > 1 and gc.collect():  # each pass frees one layer of weak dictionaries
            pass
        assert len(keys) == 1  # the guard keeps the first rule of each name


def view_set():
    class Things(ViewSet):
        def list(self, request, format=None):
            return Response("ok")

        @action(detail=False)
        def recent(self, request, format=None):
            return Response("ok")

    return Things


def registered(**view_sets):
    router = DefaultRouter()
    for name, each in view_sets.items():
        router.register(name, each, basename=name)
    return [path("", include(router.urls))]


@pytest.mark.parametrize("place", [once, lambda cls: on_method(cls, once, "list")])
def test_view_set_has_a_bucket_for_each_registration(connect, place):
    things = place(view_set())
    get = connect(registered(a=things, b=things, c=type("Child", (things,), {})))
    assert statuses(get, "/c/", "/b/", "/a/", "/a.json", "/b/", "/c/") == [200] * 3 + [429] * 3


def test_actions_of_a_limited_view_set_share_its_bucket(connect):
    get = connect(registered(a=once(view_set())))
    assert statuses(get, "/a/", "/a/recent/") == [200, 429]


def test_one_function_has_one_bucket_however_it_is_reached(connect):
    view = once(ok)
    get = connect([path("a", view), path("b", csrf_exempt(view)), path("c", without_wraps(view))])
    assert statuses(get, "/a", "/b", "/c") == [200, 429, 429]


@pytest.mark.parametrize("connect", ["wsgi"], indirect=True)
def test_view_that_a_test_calls_has_the_bucket_of_its_route(connect):
    view = once(page()).as_view()
    get = connect(view)
    assert view(RequestFactory().get("/", REMOTE_ADDR="203.0.113.1")).status_code == 200
    assert get().status == 429


def per_day(count):
    return limit(lambda request: f"{count}/day")


STACKS = {
    "function": lambda one, other: one(other(ok)),
    "async class": lambda one, other: one(other(page(True))).as_view(),
    "REST class": lambda one, other: one(other(api())).as_view(),
    "REST class and method": lambda one, other: one(on_method(api(), other)).as_view(),
    "method_decorator": lambda one, other: method_decorator([one, other], "get")(page()).as_view(),
    "method_decorator of helpers": lambda one, other: method_decorator(one, "get")(
        method_decorator(other, "get")(page())
    ).as_view(),
}


@pytest.mark.parametrize("counts", [(1, 5), (5, 1)])
@pytest.mark.parametrize("stack", STACKS)
def test_two_limits_from_a_helper_that_closes_over_numbers_both_apply(connect, stack, counts):
    if stack.endswith("helpers"):  # each request makes them anew
        limits = [lambda view, count=count: per_day(count)(view) for count in counts]
    else:
        limits = map(per_day, counts)
    assert statuses(connect(STACKS[stack](*limits)), "/", "/") == [200, 429]


@pytest.mark.parametrize("connect", ["wsgi"], indirect=True)
def test_limits_that_each_request_makes_stay_apart_when_requests_overlap(connect):
    def between(request):
        if "overlap" in request.GET:
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(get).result().status == 200
        return limited(ok, request)

    def limited(view, request):
        return per_day(3)(lambda request: view(request))(request)

    get = connect(lambda request: limited(between, request))
    assert statuses(get, "/?overlap", "/", "/") == [200, 200, 429]


@pytest.mark.parametrize("connect", ["wsgi"], indirect=True)
def test_first_request_is_served_while_another_thread_limits_a_view(connect):
    get, views = connect(once(ok)), []

    def limit_a_view(frame, event, _):  # wherever threads can switch in a weak collection
        if event == "call" and "weakref" in frame.f_code.co_filename:
            views.append(once(ok))

    sys.setprofile(limit_a_view)
    try:
        assert get().status == 200
    finally:
        sys.setprofile(None)
    assert views


def names_in_the_shop(state_dir, **env):
    script = Path(__file__).with_name("django_shop.py")
    env = os.environ | {"PYGUARD_STATE_DIR": str(state_dir), **env}
    return json.loads(subprocess.check_output([sys.executable, "-P", script], env=env))


def test_names_that_were_unambiguous_are_those_of_the_last_release(tmp_path):
    before = names_in_the_shop(tmp_path / "old", PYTHONPATH=str(RELEASED))
    assert before["stacked"] == ["view:__main__.stacked", "view:__main__.stacked#2"]
    assert names_in_the_shop(tmp_path / "new") == before
