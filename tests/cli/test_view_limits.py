"""``rules show`` lists the limit of a view that has had no request, under each framework."""

import asyncio

import fastapi
import flask
import pytest
from django.core.handlers.wsgi import WSGIHandler
from django.urls import path

from pyguard.middleware import ASGIMiddleware
from pyguard.middleware import django as for_django
from pyguard.middleware import fastapi as for_fastapi
from pyguard.middleware.flask import FlaskGuard
from tests.middleware.django import django_project
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

configure = django_project.configure


def export(*request):
    raise AssertionError("it gets no request")


def with_flask(guard, configure):
    app = flask.Flask("app")
    app.add_url_rule("/export", "export", FlaskGuard(guard, app).limit("3/day")(export))
    return app.test_client().get("/other").status_code


def with_django(guard, configure):
    routes = [path("export", for_django.limit("3/day")(export))]
    configure(routes, MIDDLEWARE=[django_project.OURS], PYGUARD=guard)
    return call_wsgi(WSGIHandler(), make_environ("/other")).status


def with_fastapi(guard, configure):
    app = fastapi.FastAPI()
    app.add_middleware(ASGIMiddleware, guard=guard)
    app.get("/export", dependencies=[fastapi.Depends(for_fastapi.limit(guard, "3/day"))])(export)
    return asyncio.run(call_asgi(app, make_scope("/other"))).status


@pytest.mark.parametrize("serve_another_path", [with_flask, with_django, with_fastapi])
def test_view_limit_is_listed_and_can_be_changed(
    cli, make_guard, configure, tmp_path, serve_another_path
):
    assert serve_another_path(make_guard(), configure) == 404
    name = f"view:{__name__}.export"
    assert cli("rules", "show").row(name) == [name, "code", 'rate="3/day"']
    (file := tmp_path / "rules.toml").write_text(f'[[rules]]\nname = "{name}"\nrate = "1/day"')
    assert cli("rules", "push", file).out.splitlines()[:2] == [
        f'~ rule "{name}"',
        '    rate: "3/day" -> "1/day"',
    ]
