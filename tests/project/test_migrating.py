"""The equivalents in docs/migrating.md answer as the libraries that they stand in for do."""

import asyncio
import random
from types import SimpleNamespace

import flask
import flask_limiter
import pytest
import slowapi
from django.core.cache import cache
from django.http import HttpResponse
from django.test import RequestFactory, override_settings
from django_ratelimit.decorators import ratelimit
from fastapi import Depends, FastAPI, Request
from flask import Blueprint, Flask
from flask_limiter.util import get_remote_address
from slowapi.middleware import SlowAPIMiddleware

from pyguard import ConfigError, Rule
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware import django as for_django
from pyguard.middleware import fastapi as for_fastapi
from pyguard.middleware.flask import FlaskGuard
from tests.middleware.django import django_site  # noqa: F401 (it makes Django's settings)
from tests.support.clients import call_asgi, make_scope


def traffic(seed, targets, count=60):
    rng = random.Random(seed)
    return [(*rng.choice(targets).split(), {"Plan": rng.choice("ab")}) for _ in range(count)]


def plan():
    return flask.request.headers["Plan"]


def rate_of_plan():
    return {"a": "2/year", "b": "4/year"}[plan()]


def flask_app(tmp_path, limit, exempt, limit_blueprint):
    (tmp_path / "logo.txt").write_text("logo")
    app = Flask(__name__, static_folder=tmp_path, static_url_path="/static")
    blueprint = Blueprint("api", __name__, url_prefix="/api")

    def add(owner, path, name, decorate=lambda view: view):
        def view(**_):
            return "ok"

        view.__name__ = view.__qualname__ = name  # Flask-Limiter knows a view by its name
        owner.route(path, methods=["GET", "POST"])(decorate(view))

    add(app, "/items/<id>", "item")
    add(app, "/plain", "plain")
    add(app, "/own", "own", limit("6/year"))
    add(app, "/both", "both", limit("6/year", override_defaults=False))
    add(app, "/posts", "posts", limit("1/year", methods=["POST"]))
    add(app, "/free", "free", exempt)
    add(blueprint, "/a", "a")
    add(blueprint, "/b", "b")
    add(blueprint, "/own", "api_own", limit("6/year"))
    limit_blueprint(blueprint, "2/year")
    app.register_blueprint(blueprint)
    return app


FLASK_CASES = {
    "default_limits": ["GET /items/1", "GET /items/2", "GET /plain"],
    "override_defaults": ["GET /own", "GET /both", "GET /plain"],
    "methods": ["GET /posts", "POST /posts"],
    "static, exempt and missing": ["GET /static/logo.txt", "GET /free", "GET /no", "GET /plain"],
    "blueprint": ["GET /api/a", "GET /api/b", "GET /api/own"],
}


@pytest.mark.parametrize("targets", FLASK_CASES.values(), ids=FLASK_CASES)
@pytest.mark.parametrize("application", ["8/year", "999/year"])
def test_flask_limiters_default_and_application_limits(make_guard, tmp_path, application, targets):
    limiter = flask_limiter.Limiter(
        get_remote_address,
        default_limits=["3/year"],
        application_limits=[application],
        storage_uri="memory://",
    )
    theirs = flask_app(
        tmp_path, limiter.limit, limiter.exempt, lambda on, rate: limiter.limit(rate)(on)
    )
    limiter.init_app(theirs)
    fg = FlaskGuard(make_guard())
    ours = flask_app(tmp_path, fg.limit, fg.exempt, fg.default_limit)
    fg.init_app(ours)
    fg.default_limit(ours, "3/year")
    fg.limit(application)(ours)
    # Where two limits meet, Flask-Limiter charges one for a request that the other refuses. So
    # each target is compared until its first refusal.
    seen = set()
    for method, path, _ in traffic(1, targets):
        if (endpoint := (method, path.rstrip("12"))) not in seen:
            wanted, found = (
                app.test_client().open(path, method=method).status_code for app in (theirs, ours)
            )
            assert found == wanted, (method, path)
            seen |= {endpoint} if wanted == 429 else set()
            if wanted == 429 and application == "8/year":
                break
    assert seen


@pytest.mark.parametrize("scope", ["default_limits", "application_limits"])
def test_flask_limiters_callables_that_use_the_request(make_guard, scope):
    def statuses(protect):
        app = Flask(__name__)
        for name in "ab":
            app.get(f"/{name}", endpoint=name)(lambda: "ok")
        kept = protect(app)  # noqa: F841
        client, requests = app.test_client(), traffic(2, ["GET /a", "GET /b", "GET /a?skip=1"])
        return [client.get(path, headers=headers).status_code for _, path, headers in requests]

    def is_skipped():
        return "skip" in flask.request.args

    def theirs(app):
        limiter = flask_limiter.Limiter(
            plan, app=app, storage_uri="memory://", **{scope: [rate_of_plan]}
        )
        limiter.request_filter(is_skipped)
        return limiter

    def ours(app):
        fg = FlaskGuard(make_guard(), app)
        settings = {"key": lambda _: plan(), "when": lambda _: not is_skipped()}
        if scope == "default_limits":
            return fg.default_limit(app, lambda _: rate_of_plan(), **settings)
        return fg.limit(lambda _: rate_of_plan(), **settings)(app)

    wanted = statuses(theirs)
    assert statuses(ours) == wanted
    assert set(wanted) == {200, 429}


def test_default_limit_keeps_its_buckets_when_a_route_is_added(make_guard, state_dir):
    def statuses(*routes):
        app = Flask(__name__)
        FlaskGuard(make_guard(state_dir=state_dir), app).default_limit(app, "1/day")
        for name in routes:
            app.get(f"/{name}", endpoint=name)(lambda: "ok")
        answers = [app.test_client().get(f"/{name}") for name in routes]
        assert "report" not in str(answers[-1].headers)
        return [answer.status_code for answer in answers]

    assert statuses("report") + statuses("about", "report") == [200, 200, 429]


def test_default_limit_needs_an_app_or_a_blueprint(make_guard):
    with pytest.raises(ConfigError, match="an app or a blueprint"):
        FlaskGuard(make_guard()).default_limit("1/day")


@pytest.mark.parametrize("rate", [(2, 10**8), "2/1000d"])
def test_django_ratelimits_callables(make_guard, rate):
    def rate_of(group, request):
        return rate if request.user.pk == "a" else None

    def key_of(group, request):
        return request.user.pk

    def view(request):
        return HttpResponse(status=429 if getattr(request, "limited", False) else 200)

    def statuses(limited):
        for _, path, headers in traffic(3, ["GET /"], 12):
            request = RequestFactory().get(path)
            request.user = SimpleNamespace(pk=headers["Plan"])
            yield limited(request).status_code

    cache.clear()
    wanted = list(statuses(ratelimit("g", key_of, rate_of, block=False)(view)))
    ours = for_django.limit(
        lambda r: rate_of("g", for_django.native_request(r)),
        key=lambda r: key_of("g", for_django.native_request(r)),
    )
    with override_settings(PYGUARD=make_guard()):
        assert list(statuses(ours(view))) == wanted
    assert set(wanted) == {200, 429}


@pytest.mark.parametrize("rate", [(1, 0), (1, -1), (-1, 1), (1.5, 1), ("1", 1), (1, float("nan"))])
def test_bad_pair_fails_at_start_up(rate):
    with pytest.raises(ConfigError, match="rate"):
        Rule("a", rate=rate)


@pytest.mark.parametrize("key_style", ["url", "endpoint"])
def test_slowapis_default_limits(make_guard, key_style):
    def statuses(api, own, both):
        def item(request: Request, id: int): ...
        def plain(request: Request): ...
        def with_own(request: Request): ...
        def with_both(request: Request): ...

        api.get("/items/{id}")(item)
        api.get("/plain")(plain)
        own(with_own)
        both(with_both)
        targets = ["GET /items/1", "GET /items/2", "GET /plain", "GET /own", "GET /both", "GET /no"]
        scopes = [make_scope(path) for _, path, _ in traffic(4, targets)]
        return [asyncio.run(call_asgi(api, scope)).status for scope in scopes]

    theirs, guard = FastAPI(), make_guard()
    limiter = slowapi.Limiter(lambda request: "all", ["3/year"], key_style=key_style)
    theirs.state.limiter = limiter
    theirs.add_middleware(SlowAPIMiddleware)
    wanted = statuses(
        theirs,
        lambda view: theirs.get("/own")(limiter.limit("5/year")(view)),
        lambda view: theirs.get("/both")(limiter.limit("5/year", override_defaults=False)(view)),
    )
    key = ["ip", lambda r: r.path] if key_style == "url" else "ip"
    ours = FastAPI(dependencies=[Depends(for_fastapi.default_limit(guard, "3/year", key=key))])
    ours.add_middleware(ASGIMiddleware, guard=guard)
    own, both = (
        [Depends(for_fastapi.limit(guard, "5/year", override_defaults=overrides))]
        for overrides in (True, False)
    )
    found = statuses(ours, ours.get("/own", dependencies=own), ours.get("/both", dependencies=both))
    assert found == wanted
    assert set(wanted) == {200, 404, 429}
