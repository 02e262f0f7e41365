"""Sites with a document. A maker returns the document, and a function that sends a request."""

import json
import re
from contextlib import contextmanager

from fastapi import Depends, FastAPI

from pyguard.middleware import ASGIMiddleware
from pyguard.middleware import django as django_guard
from pyguard.middleware import fastapi as fastapi_guard
from tests.middleware.core.sites import asgi_client, wsgi_client
from tests.middleware.django import django_project

# isort: split
# These read the settings, which django_project has made.
from django.core.handlers.wsgi import WSGIHandler
from django.test import override_settings
from django.urls import path
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.settings import patched_settings
from rest_framework.response import Response
from rest_framework.views import APIView

HOOK = "pyguard.middleware.django.document_refusals"


@contextmanager
def django_site(guard, *patterns, version=None, **spectacular):
    with (
        override_settings(
            PYGUARD=guard,
            MIDDLEWARE=[django_project.OURS],
            ROOT_URLCONF=django_project.urlconf(*patterns),
        ),
        patched_settings({"POSTPROCESSING_HOOKS": [HOOK], **spectacular}),
    ):
        document = SchemaGenerator(api_version=version).get_schema(public=True)
        yield json.loads(json.dumps(document)), wsgi_client(WSGIHandler())


def api_view(work=lambda: None):
    class Api(APIView):
        def get(self, request, **_):
            return Response([work()])

        def post(self, request, **_):
            return Response([work()])

    return Api


def rest_framework(guard, routes, work):
    """``routes`` has each path's limit, as a dict of settings, or None."""
    patterns = []
    for route, limit in routes.items():
        view = api_view(work) if limit is None else django_guard.limit(**limit)(api_view(work))
        route = re.sub(r"\{(\w+)(?::(\w+))?\}", lambda it: f"<{it[2] or 'str'}:{it[1]}>", route)
        patterns.append(path(route[1:], view.as_view()))
    return django_site(guard, *patterns)


@contextmanager
def fastapi(guard, routes, work):
    app = FastAPI()
    app.add_middleware(ASGIMiddleware, guard=guard)
    fastapi_guard.document_refusals(app, guard)
    for route, limit in routes.items():
        limits = [] if limit is None else [Depends(fastapi_guard.limit(guard, **limit))]
        names = re.findall(r"\{(\w+)", route)
        declared = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
        for add in app.get, app.post:
            add(route, dependencies=limits, openapi_extra={"parameters": declared})(
                lambda: [work()]
            )
    yield app.openapi(), asgi_client(app)
