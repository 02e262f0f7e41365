"""Django's and REST framework's routes, for tests of which requests reach a view."""

from contextlib import contextmanager

from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from django.views import View

from tests.middleware.django.django_site import make_site

# isort: split
# REST framework reads the settings, which the import above has made.
from rest_framework import routers, viewsets
from rest_framework.response import Response

from pyguard.middleware.django import limit
from tests.support.clients import call_wsgi, make_environ

runs = []


def any_method(request):
    runs.append(request.method)
    return HttpResponse("done")


@limit("2/hour")
def limited(request):
    return any_method(request)


@limit("1/hour", methods="DELETE")
def delete(request):
    return any_method(request)


def from_form(request):
    """As a layer does that has found ``_method`` in the body."""
    request.method = "DELETE"
    return delete(request)


class Form(View):
    def post(self, request):
        return any_method(request)


class Exports(viewsets.ViewSet):
    permission_classes = ()

    def create(self, request, format=None):
        return Response("made")

    def retrieve(self, request, pk, format=None):
        return Response(pk)


router = routers.DefaultRouter()
router.register("exports", Exports, basename="export")
urlpatterns = [
    path("any", any_method),
    path("limited", limited),
    path("from-form", from_form),
    path("form", Form.as_view()),
    *router.urls,
]


@contextmanager
def routed_site(guard):
    """Gives a function that takes what ``make_environ`` takes."""
    runs.clear()
    with override_settings(ROOT_URLCONF=__name__):
        site = make_site(guard)
        yield lambda target, **request: call_wsgi(site, make_environ(target, **request))
