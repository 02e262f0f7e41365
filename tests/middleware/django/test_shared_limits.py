"""Views that share a limit's name, each with its own cost or condition."""

from django.core import checks
from django.urls import path

from pyguard.middleware.django import limit
from tests.middleware.django import django_project
from tests.middleware.django.django_project import api, ok, ok_async, on_method, page, statuses

# isort: split
# This reads the settings, which django_project has made.
from ninja import NinjaAPI

configure, connect = django_project.configure, django_project.connect


def shared(**own):
    return limit("31/day", name="credits", **own)


def test_each_kind_of_view_pays_its_own_cost_from_one_bucket(connect, request, caplog):
    ninja = NinjaAPI(urls_namespace=request.node.name)
    ninja.get("/")(shared(cost=16)(lambda request: "ok"))
    views = {
        "function": shared()(ok),
        "async": shared(cost=2)(ok_async),
        "class": shared(cost=4)(page()).as_view(),
        "rest": shared(cost=lambda _: 8)(api()).as_view(),
        "free": shared(when=lambda _: False)(ok),
        "ninja/": ninja.urls,
    }
    get = connect([path(f"shared/{name}", view) for name, view in views.items()])
    targets = [f"/shared/{name}" for name in views]
    assert statuses(get, *targets) == [200] * 6
    assert statuses(get, *targets) == [429, 429, 429, 429, 200, 429]
    assert "credits" not in caplog.text
    assert not [each for each in checks.run_checks() if "credits" in each.msg]


def test_cost_of_a_method_adds_to_that_of_its_class(connect):
    get = connect(shared()(on_method(api(), shared(cost=28), "post")).as_view())
    methods = ["POST", "POST", "GET", "GET", "GET"]
    assert [get("/", method).status for method in methods] == [200, 429, 200, 200, 429]
