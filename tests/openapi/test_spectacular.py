"""What is particular to drf-spectacular's document."""

import pytest

from pyguard import Overload, Rule
from pyguard.middleware.django import exempt, limit
from tests.openapi.checks import described, refusals
from tests.openapi.sites import api_view, django_site

# isort: split
# These read the settings, which sites has made.
from django.urls import include, path, re_path
from django.utils.decorators import method_decorator
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.renderers import OpenApiYamlRenderer
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import decorators, routers, versioning, viewsets
from rest_framework.response import Response
from rest_framework.views import APIView


def test_limit_is_on_the_methods_that_really_meet_it(make_guard):
    class Methods(APIView):
        @limit("0/day")
        def get(self, request):
            return Response()

        def post(self, request):
            return Response(request.data.get("not the view's get"))

        def put(self, request):
            return self.save(request)

        @method_decorator(limit("0/day"))
        def save(self, request):
            return Response()

    class Inherits(Methods):
        def get(self, request):
            return super().get(request)

        def put(self, request):
            return Response()

    class Users(viewsets.ViewSet):
        def list(self, request):
            return Response({}.update())

        @limit("0/day")
        def update(self, request, pk):
            return Response()

        def partial_update(self, request, pk):
            return self.update(request, pk)

        @decorators.action(detail=False)
        @limit("0/day")
        def export(self, request):
            return Response()

    @decorators.api_view(["GET", "POST"])
    @limit("0/day", methods="POST")
    def function(request):
        return Response()

    router = routers.SimpleRouter()
    router.register("users", Users, "users")
    patterns = [
        path("methods", Methods.as_view()),
        path("inherits", Inherits.as_view()),
        path("function", function),
        path("wrapped", limit("0/day")(api_view().as_view())),
    ]
    with django_site(make_guard(), *patterns, *router.urls) as (document, send):
        found = refusals(document)
        real = {name: send(*name.split()[::-1]).status for name in found}
    assert {name: "429" if status == 429 else "" for name, status in real.items()} == found
    assert sorted(real.values()) == [200] * 5 + [429] * 9


def test_exempt_view_keeps_only_its_own_limits(make_guard):
    guard = make_guard(Rule("all", concurrency=1), overload=Overload(1))
    patterns = [
        path("usual", api_view().as_view()),
        path("exempt", exempt(api_view()).as_view()),
        path("limited", exempt(limit("1/day")(api_view())).as_view()),
    ]
    with django_site(guard, *patterns) as (document, _):
        found = [refusals(document)[f"GET /{name}"] for name in ("usual", "exempt", "limited")]
    assert found == ["503", "", "429"]


def test_what_the_view_has_described_is_kept(make_guard):
    view = extend_schema(responses={429: OpenApiResponse(description="ours")})(api_view())
    guard = make_guard(Rule("all", rate="1/day", concurrency=1))
    with django_site(guard, path("a", view.as_view())) as (document, _):
        assert refusals(document)["GET /a"] == "429 503"
        assert described(document, "GET /a", 429) == {"description": "ours"}


@pytest.mark.parametrize(
    ("settings", "limited"),
    [
        ({}, "/api/users/{user_id}"),
        ({"OAS_VERSION": "3.1.0"}, "/api/users/{user_id}"),
        ({"CAMELIZE_NAMES": True}, "/api/users/{userId}"),
        ({"SCHEMA_PATH_PREFIX_TRIM": True}, "/users/{user_id}"),
        ({"SCHEMA_PATH_PREFIX_TRIM": True, "SCHEMA_PATH_PREFIX": "/a.i/"}, "/users/{user_id}"),
        ({"SCHEMA_PATH_PREFIX_INSERT": "/shop"}, "/shop/api/users/{user_id}"),
    ],
)
def test_rules_match_the_real_path_however_it_is_listed(make_guard, settings, limited):
    guard = make_guard(Rule("users", path="/api/users/*", methods="GET", rate="1/day"))
    patterns = [
        path("api/users/<int:user_id>", api_view().as_view()),
        path("api/admin/users/<int:user_id>", api_view().as_view()),
    ]
    with django_site(guard, *patterns, **settings) as (document, _):
        assert [name for name, found in refusals(document).items() if found] == [f"GET {limited}"]


@pytest.mark.parametrize(("version", "expected"), [("v1", ""), ("v2", "429")])
@pytest.mark.parametrize("kind", [versioning.URLPathVersioning, versioning.NamespaceVersioning])
def test_each_version_has_its_own_rules(make_guard, kind, version, expected):
    view = type("Versioned", (api_view(),), {"versioning_class": kind}).as_view()
    patterns = [re_path(r"^(?P<version>v[12])/a$", view)]
    if kind is versioning.NamespaceVersioning:
        patterns = [path(f"{it}/", include(([path("a", view)], it))) for it in ("v1", "v2")]
    trim = {"SCHEMA_PATH_PREFIX_TRIM": True, "SCHEMA_PATH_PREFIX": "/v[0-9]"}
    guard = make_guard(Rule("new", path="/v2/*", rate="1/day"))
    with django_site(guard, *patterns, version=version, **trim) as (document, _):
        assert refusals(document)["GET /a"] == expected


def test_yaml_has_no_aliases(make_guard):
    with django_site(make_guard(Rule("all", rate="1/day")), path("a", api_view().as_view())):
        text = OpenApiYamlRenderer().render(SchemaGenerator().get_schema(public=True)).decode()
    assert text.count("'429':") == 2
    assert "&id" not in text
