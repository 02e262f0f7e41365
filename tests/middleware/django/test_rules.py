"""Requests that reach a view by another method or path than a rule expects, or hang in it."""

import asyncio
import threading

import pytest
from django.core.exceptions import PermissionDenied, SuspiciousOperation
from django.core.handlers.asgi import ASGIHandler
from django.http import Http404, HttpResponse, UnreadablePostError
from django.urls import include, path

from pyguard import Rule
from pyguard.middleware.django import limit
from tests.middleware.django import django_project
from tests.middleware.django.django_project import (
    FRAGILE,
    OURS,
    api,
    inside_only,
    leave,
    middleware_of,
    page,
    statuses,
)
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until_async

# isort: split
from ninja import NinjaAPI
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.viewsets import ViewSet

configure, connect = django_project.configure, django_project.connect

PREFLIGHT = {
    "method": "OPTIONS",
    "headers": {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"},
}


def counting(runs, is_async=False):
    def view(request):
        runs.append(request.method)
        return HttpResponse("ok")

    async def view_async(request):
        return view(request)

    return view_async if is_async else view


@pytest.mark.parametrize("is_async", [False, True])
def test_forged_preflight_pays_for_a_limited_view(connect, is_async):
    get = connect(limit("2/hour")(counting(runs := [], is_async)))
    assert statuses(get, *"/" * 4, **PREFLIGHT) == [200, 200, 429, 429]
    assert (len(runs), get().status) == (2, 429)


@inside_only
@pytest.mark.parametrize("is_async", [False, True])
def test_forged_preflight_pays_for_a_view_under_a_rule(connect, is_async):
    get = connect(counting(runs := [], is_async), Rule("all", rate="2/hour"))
    assert statuses(get, *"/" * 4, **PREFLIGHT) == [200, 200, 429, 429]
    assert len(runs) == 2


def test_forged_preflight_pays_for_an_operation_of_ninjas(connect):
    ninja, runs = NinjaAPI(), []
    ninja.api_operation(["OPTIONS"], "")(limit("2/hour")(counting(runs)))
    statuses(connect([path("", ninja.urls)]), *"/" * 9, **PREFLIGHT)
    assert len(runs) == 2


@pytest.mark.parametrize("make", [page, lambda: page(True), api])
def test_preflight_that_a_class_answers_is_free(connect, make):
    get = connect(limit("1/hour")(make()).as_view(), Rule("all", rate="1/hour"))
    assert statuses(get, *"/" * 3, **PREFLIGHT) + statuses(get, "/", "/") == [200] * 4 + [429]


def test_rule_covers_the_format_suffixes_of_rest_frameworks_router(connect):
    class Exports(ViewSet):
        def create(self, request, format=None):
            return Response("ok")

    router = DefaultRouter()
    router.register("exports", Exports, basename="exports")
    get = connect([path("", include(router.urls))], Rule("all", path="/exports/*", rate="1/day"))
    assert statuses(get, "/exports.json", "/exports.json/", method="POST") == [200, 429]


@middleware_of
def method_override(request):
    request.method = request.headers.get("X-HTTP-Method-Override", request.method)


@pytest.mark.parametrize("is_rule", [False, True])
def test_limit_on_a_method_holds_under_a_method_override(connect, is_rule):
    settings, view = {"rate": "1/day", "methods": "DELETE"}, counting(runs := [])
    arguments = (view, Rule("delete", **settings)) if is_rule else (limit(**settings)(view),)
    get = connect(*arguments, middleware=[f"{__name__}.method_override"])
    found = statuses(get, "/", "/", method="POST", headers={"X-HTTP-Method-Override": "DELETE"})
    assert (found, runs) == ([200, 429], ["DELETE"])


@pytest.mark.parametrize(
    "mistake", [Http404, PermissionDenied, SuspiciousOperation, UnreadablePostError]
)
def test_clients_mistake_does_not_open_the_breaker(connect, mistake):
    def view(request):
        raise mistake

    assert statuses(connect(view, FRAGILE), "/", "/ok")[1] == 200


@pytest.mark.parametrize("is_rule", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@in_loop
async def test_clients_that_give_up_on_a_hung_view_open_its_breaker(
    configure, make_guard, clock, is_async, is_rule
):
    entered, may_return = [], threading.Event()

    def hung(request):
        entered.append(request)
        if len(entered) == 1:
            may_return.wait(60)
        return HttpResponse("ok")

    async def hung_async(request):
        entered.append(request)
        if len(entered) == 1:
            await asyncio.Event().wait()
        return HttpResponse("ok")

    view = hung_async if is_async else hung
    view = view if is_rule else limit(breaker={"min_calls": 1})(view)
    configure(view, MIDDLEWARE=[OURS], PYGUARD=make_guard(*[FRAGILE] * is_rule))
    site, connection = ASGIHandler(), Connection()
    task = asyncio.create_task(connection.run(site, make_scope()))
    try:
        await wait_until_async(lambda: entered)
        clock.advance(1)
        leaving = asyncio.create_task(leave(connection, task))
        await wait_until_async(lambda: "pyguard.context" not in entered[0].scope)
        assert (await call_asgi(site, make_scope())).status == 503
    finally:
        may_return.set()
    await leaving
