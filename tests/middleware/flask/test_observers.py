"""A rule's refusal enters Flask only if some code of the app would see it."""

import functools

import flask
import pytest
from flask import Blueprint, Flask
from flask.sessions import SecureCookieSessionInterface
from werkzeug.exceptions import HTTPException, TooManyRequests

from pyguard import BreakerOpen, RateLimited, Refused, Rule
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import call_wsgi, make_environ

SIGNALS = [
    *("request_finished", "request_tearing_down"),
    *("appcontext_pushed", "appcontext_tearing_down", "appcontext_popped"),
]
METHODS = [
    *("request_context", "app_context", "make_response", "finalize_request", "process_response"),
    *("do_teardown_request", "do_teardown_appcontext"),
]


class CountedSessions(SecureCookieSessionInterface):
    opened = 0

    def open_session(self, app, request):
        self.opened += 1


def get(app, **request):
    return call_wsgi(app, make_environ("/", **request))


def guarded(app, make_guard, **options):
    app.session_interface = CountedSessions()
    FlaskGuard(make_guard(Rule("address", rate="1/minute"), **options), app)
    return app


def noting(seen, function):
    @functools.wraps(function)
    def note(*args, **kwargs):
        seen.append(function)
        return function(*args, **kwargs)

    return note


@pytest.fixture
def app(make_guard):
    """It has sent one refusal, and may still be given hooks: no request has entered Flask."""
    app = Flask(__name__)
    app.wsgi_app = lambda environ, start_response: start_response("200 OK", []) and [b""]
    guarded(app, make_guard)
    assert [get(app).status for _ in range(2)] == [200, 429]
    assert app.session_interface.opened == 0
    return app


def test_handlers_and_hooks_that_get_no_refusal_keep_it_out_of_flask(app):
    for handled in (404, 500, 503, Exception, KeyError, BreakerOpen):
        app.register_error_handler(handled, lambda error: ("handled", 418))
    app.before_request(lambda: ("hook", 418))
    with flask.request_finished.connected_to(lambda *_, **__: None, Flask("another")):
        assert get(app).status == 429
    assert app.session_interface.opened == 0


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("headers", [{}, {"Origin": "https://a.test"}])
def test_answer_is_the_same_either_way(app, method, headers):
    direct = get(app, method=method, headers=headers)
    app.after_request(lambda response: response)
    through = get(app, method=method, headers=headers)
    assert app.session_interface.opened == 1
    assert (direct.status, direct.body) == (through.status, through.body)
    assert sorted(direct.headers) == sorted(through.headers)


@pytest.mark.parametrize("in_blueprint", [False, True])
@pytest.mark.parametrize("handled", [429, TooManyRequests, HTTPException, RateLimited, Refused])
def test_handler_that_is_added_later_gets_the_refusal(app, handled, in_blueprint):
    blueprint = Blueprint("api", __name__)
    blueprint.get("/")(lambda: "ok")
    (blueprint if in_blueprint else app).register_error_handler(handled, lambda _: ("mine", 429))
    app.register_blueprint(blueprint)
    assert get(app).body == b"mine"


@pytest.mark.parametrize(
    "hook", ["after_request", "teardown_request", "teardown_appcontext", "blueprint"]
)
def test_hook_that_is_added_later_runs(app, hook):
    seen, blueprint = [], Blueprint("api", __name__)
    blueprint.get("/")(lambda: "ok")
    getattr(app, hook, blueprint.after_request)(noting(seen, lambda given: given))
    app.register_blueprint(blueprint)
    assert (get(app).status, len(seen)) == (429, 1)


@pytest.mark.parametrize("for_all_apps", [False, True])
@pytest.mark.parametrize("signal", SIGNALS)
def test_receiver_that_is_connected_later_is_called(app, signal, for_all_apps):
    seen, sender = [], () if for_all_apps else (app,)
    with getattr(flask, signal).connected_to(noting(seen, lambda *_, **__: None), *sender):
        assert (get(app).status, len(seen)) == (429, 1)


@pytest.mark.parametrize("owner", ["app", "class, later", "class, at first"])
@pytest.mark.parametrize("method", METHODS)
def test_replaced_method_is_called_as_if_the_app_had_a_hook(make_guard, monkeypatch, method, owner):
    seen, app = [], Flask(__name__)
    target = app if owner == "app" else Flask
    if owner != "class, at first":
        guarded(app, make_guard)
    monkeypatch.setattr(target, method, noting(seen, getattr(target, method)))
    if owner == "class, at first":
        guarded(app, make_guard)
    get(app)
    calls = len(seen)  # not every version of Flask calls them all
    assert (get(app).status, app.session_interface.opened) == (429, 2)
    assert (len(seen) > calls) == (calls > 0)


def test_apps_own_response_class_makes_the_answer(app):
    class Marked(flask.Response):
        def get_wsgi_headers(self, environ):
            self.headers["X-Marked"] = "yes"
            return super().get_wsgi_headers(environ)

    app.response_class = Marked
    assert get(app).headers["X-Marked"] == "yes"


def test_on_refusal_may_use_flasks_request(make_guard):
    def on_refusal(request, refusal):
        return 429, {}, flask.request.url

    app = guarded(Flask(__name__), make_guard, on_refusal=on_refusal)
    get(app)
    assert get(app).body.startswith(b"http://")


@pytest.mark.parametrize("in_class", [False, True])
def test_proxy_that_is_put_on_a_method_later_is_called(app, monkeypatch, in_class):
    """A tracer's proxy is equal to the method that it wraps."""
    wrapt = pytest.importorskip("wrapt", reason="it comes with OpenTelemetry's instrumentation")
    seen, owner = [], Flask if in_class else app

    def trace(method, instance, args, kwargs):
        return noting(seen, method)(*args, **kwargs)

    proxy = wrapt.FunctionWrapper(owner.process_response, trace)
    monkeypatch.setattr(owner, "process_response", proxy)
    assert (get(app).status, len(seen)) == (429, 1)
