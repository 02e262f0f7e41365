"""A script that prints the names of the limits that each of its views meets, and their rates."""

# ruff: noqa: E402
import json

import django
from django.conf import settings

from pyguard import Guard

guard = Guard("shop", max_keys=1000)
settings.configure(
    ALLOWED_HOSTS=["*"],
    PYGUARD=guard,
    ROOT_URLCONF="__main__",
    SECRET_KEY="test",
    MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware"],
    REST_FRAMEWORK={"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []},
)
django.setup()
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from ninja import NinjaAPI
from ninja.decorators import decorate_view
from rest_framework.decorators import action, api_view
from rest_framework.routers import SimpleRouter
from rest_framework.viewsets import ViewSet

from pyguard.middleware.django import limit


class Page(View):
    def get(self, request):
        return HttpResponse()


@limit("1/day")
@limit("2/day")
def stacked(request):
    return HttpResponse()


@limit("3/day")
@limit("4/day")
class Whole(Page):
    pass


@limit("5/day")
class Base(Page):
    pass


class OnlyChild(Base):
    pass


class Method(View):
    @limit("6/day")
    def get(self, request):
        return HttpResponse()


class Overriding(Method):
    def get(self, request):
        return HttpResponse()


@method_decorator([limit("7/day"), limit("8/day")], name="dispatch")
class Listed(Page):
    pass


@method_decorator(limit("9/day"), name="get")
@method_decorator(limit("10/day"), name="get")
class Stacked(Page):
    pass


class StackedChild(Stacked):
    pass


@method_decorator(lambda view: limit("11/day")(view), name="get")
class Helped(Page):
    pass


@limit("12/day")
@api_view()
@limit("13/day")
def around(request):
    return HttpResponse()


@limit("14/day", key="user")
class Things(ViewSet):
    def list(self, request):
        return HttpResponse()

    @action(detail=False)
    @limit("15/day")
    def recent(self, request):
        return HttpResponse()


api = NinjaAPI()


@api.get("operation")
@limit("16/day")
def operation(request):
    return {}


@api.get("run")
@decorate_view(limit("17/day"))
def run(request):
    return {}


@api.get("again")
@decorate_view(limit("17/day"))
def again(request):
    return {}


router = SimpleRouter()
router.register("things", Things, basename="things")
classes = [Whole, OnlyChild, Method, Listed, Stacked, StackedChild, Helped]
views = {
    "stacked": stacked,
    "alias": stacked,
    "before-method": Overriding.as_view(),
    "around": around,
    "one": limit("18/day")(Page.as_view()),
    "two": limit("19/day")(Page.as_view()),
    **{each.__name__.lower() + "-class": each.as_view() for each in classes},
}
urlpatterns = [*(path(*each) for each in views.items()), *router.urls, path("", api.urls)]


def requests_by_limit():
    return {name: its["served"] + its["refused"] for name, its in guard.stats()["rules"].items()}


found = {}
for target in [*views, "things/", "things/recent/", "operation", "run", "again"]:
    before = requests_by_limit()
    Client().get(f"/{target}")
    counts = requests_by_limit().items()
    found[target] = sorted(name for name, count in counts if count > before.get(name, 0))
registry = (
    guard._roster if hasattr(guard, "_roster") else guard._parts.registry
)  # 0.1 runs this too
found["rates"] = {rule.name: rule.rate for rule in registry.view_rules}
print(json.dumps(found))
