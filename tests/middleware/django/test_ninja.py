from types import MethodType, SimpleNamespace

import pytest
from django.urls import path

from pyguard.middleware.django import exempt, limit
from tests.middleware.django import django_project
from tests.middleware.django.django_project import NOTHING, inside_only, statuses

# isort: split
from ninja import NinjaAPI, Router
from ninja.decorators import decorate_view
from ninja.streaming import JSONL
from ninja.testing import TestClient

configure, connect = django_project.configure, django_project.connect
pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
each_kind = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def token(request):
    return request.headers.get("Token")


def operation(is_async):
    def view(request):
        return {}

    async def view_async(request):
        return {}

    return view_async if is_async else view


def on_router(mode):
    def place(api, target, decorator, view):
        router = Router()
        router.add_decorator(decorator, mode=mode)
        router.get("")(view)
        api.add_router(target, router)

    return place


PLACES = {
    "below": lambda api, target, d, view: api.get(target)(d(view)),
    "above": lambda api, target, d, view: d(api.get(target)(view)),
    "decorate_view": lambda api, target, d, view: api.get(target)(decorate_view(d)(view)),
    "decorate_view above": lambda api, target, d, view: decorate_view(d)(api.get(target)(view)),
    "router": on_router("operation"),
    "router's views": on_router("view"),
}


def urls(place, decorator, is_async=False, auth=token):
    api = NinjaAPI(auth=auth)
    for target in "ab":
        PLACES[place](api, target, decorator, operation(is_async))
    api.get("other")(operation(is_async))
    return [path("", api.urls)]


@each_kind
@pytest.mark.parametrize("place", PLACES)
def test_user_is_what_auth_returns_and_each_operation_has_a_bucket(connect, place, is_async):
    get = connect(urls(place, limit("1/day", key="user"), is_async))
    asked = [("/a", "ann"), ("/a", "bob"), ("/b", "ann"), ("/a", "ann"), ("/a", "")]
    answers = [get(target, headers={"Token": name}) for target, name in asked]
    assert [answer.status for answer in answers] == [200, 200, 200, 429, 401]
    assert answers[3].json["retry_after"] == 86400


@each_kind
@pytest.mark.parametrize("result", [True, SimpleNamespace(scope="read")])
def test_auth_that_names_nobody_leaves_the_user_and_then_the_address(connect, result, is_async):
    get = connect(urls("below", limit("1/day", key="user"), is_async, lambda request: result))
    asked = [("ann", "10.0.0.1"), ("ann", "10.0.0.2"), ("", "10.0.0.1"), ("", "10.0.0.2")]
    found = [get("/a", headers={"User": name}, peer=peer).status for name, peer in asked]
    assert found == [200, 429, 200, 200]


def test_limit_by_address_around_an_operation_counts_bad_tokens(connect):
    assert statuses(connect(urls("decorate_view", limit("1/day"))), "/a", "/a") == [401, 429]


@inside_only
@each_kind
@pytest.mark.parametrize("place", PLACES)
def test_exempt_operation(connect, place, is_async):
    get = connect(urls(place, exempt, is_async, auth=None), NOTHING)
    assert statuses(get, "/a", "/other") + statuses(get, "/a", method="POST") == [200, 429, 429]


@each_kind
def test_limit_on_an_operation_that_streams(connect, make_guard, is_async):
    def items(request):
        yield 1

    async def items_async(request):
        yield 1

    api, guard = NinjaAPI(auth=token), make_guard()
    api.get("", response=JSONL[int])(limit("1/day", key="user")(items_async if is_async else items))
    get = connect([path("", api.urls)], guard=guard)
    answers = [get(headers={"Token": name}) for name in "aba"]
    assert [answer.status for answer in answers] == [200, 200, 429]
    assert answers[0].body == b"1\n"


def test_limit_applies_under_ninjas_test_client(configure, make_guard):
    configure(PYGUARD=make_guard())
    router = Router(auth=token)
    router.get("")(limit("1/day", key="user")(operation(False)))
    client = TestClient(router)
    found = [client.get("", headers={"Token": name}).status_code for name in "aba"]
    assert found == [200, 200, 429]


def errors(caplog):
    return [each.message for each in caplog.records if each.name == "pyguard"]


def test_limit_above_several_operations_is_reported(connect, caplog):
    api = NinjaAPI()
    limit("1/day")(api.get("a")(api.get("b")(operation(False))))
    assert statuses(connect([path("", api.urls)]), "/a", "/a") == [200, 429]
    assert ["put the limit below them" in message for message in errors(caplog)] == [True]


@pytest.mark.parametrize("change", [None, "_ninja_operation", "view_func", "run"])
def test_version_that_would_skip_a_limit_is_reported_once(monkeypatch, caplog, change):
    class Later(Router):
        def add_api_operation(self, path, methods, view, **options):
            super().add_api_operation(path, methods, view, **options)
            if change == "run":
                view._ninja_operation.run = MethodType(lambda self: None, view._ninja_operation)
            elif change:
                delattr(view._ninja_operation if change == "view_func" else view, change)

    monkeypatch.setattr("ninja.Router", Later)
    for _ in range(2):
        limit("1/day")(Later().get("")(operation(False)))
    assert len(errors(caplog)) == bool(change)
