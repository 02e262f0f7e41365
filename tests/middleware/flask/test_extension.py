import io
import sys

import pytest
from flask import Flask, request, send_file
from werkzeug.middleware.proxy_fix import ProxyFix

from pyguard import RateLimited, Refused, Rule
from pyguard.middleware import WSGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import call_wsgi, make_environ


def refuse():
    raise RateLimited(retry_after=3)


@pytest.fixture
def app():
    app = Flask(__name__)
    app.add_url_rule("/ok", "ok", lambda: {"ok": True})
    app.add_url_rule("/refuse", "refuse", refuse)
    app.add_url_rule("/fail", "fail", lambda: 1 / 0)
    app.add_url_rule("/stream", "stream", lambda: (refuse() for _ in "a"))
    app.add_url_rule("/file", "file", lambda: send_file(io.BytesIO(b"ab"), "text/plain"))
    app.add_url_rule("/upload", "upload", lambda: request.get_data(), methods=["POST"])
    return app


@pytest.fixture(params=["extension", "wsgi_app", "whole app", "behind ProxyFix"])
def protect(request, app, make_guard):
    def protect(*rules):
        guard = make_guard(*rules)
        if request.param == "whole app":
            return WSGIMiddleware(app, guard)
        if request.param == "extension":
            for _ in range(2):
                FlaskGuard(guard).init_app(app)
        else:
            inner = app.wsgi_app if request.param == "wsgi_app" else ProxyFix(app.wsgi_app)
            app.wsgi_app = WSGIMiddleware(inner, guard)
        return app

    return protect


def statuses(app, *targets):
    return [call_wsgi(app, make_environ(target)).status for target in targets]


def test_each_request_is_charged_once_and_frees_its_slot(protect):
    guarded = protect(Rule("a", rate="4/day", concurrency=1))
    assert statuses(guarded, "/ok", "/file", "/fail", "/no", "/ok") == [200, 200, 500, 404, 429]


@pytest.mark.parametrize("target", ["/refuse", "/stream"])
@pytest.mark.parametrize("debug", [False, True])
def test_refusal_in_a_view_is_answered_and_not_logged(app, protect, caplog, target, debug):
    app.debug = debug
    app.register_error_handler(Exception, lambda error: ("caught", 500))
    response = call_wsgi(protect(Rule("a", rate="9/day")), make_environ(target))
    assert (response.status, response.json["retry_after"]) == (429, 3)
    for name in ("RateLimit", "Retry-After", "Content-Type", "Content-Length"):
        assert len(response.headers.getlist(name)) == 1
    assert not caplog.records


def test_apps_own_handler_of_refusals_is_kept(app, protect):
    app.register_error_handler(Refused, lambda error: ("mine", 418))
    assert statuses(protect(), "/refuse") == [418]


@pytest.mark.parametrize("api_first", [False, True])
def test_extension_that_takes_every_error_gets_no_refusal(app, protect, api_first):
    def add_api():  # as Flask-RESTful and Flask-RESTX do
        app.handle_user_exception = lambda error: ("caught", 500)

    if api_first:
        add_api()
    guarded = protect()
    if not api_first:
        add_api()
    assert statuses(guarded, "/refuse", "/fail", "/refuse") == [429, 500, 429]
    assert not any(app.before_request_funcs.values())


def test_app_can_be_wrapped_anew_for_each_of_many_tests(app, make_guard):
    guard = make_guard()
    for _ in range(sys.getrecursionlimit()):
        guarded = WSGIMiddleware(app, guard)
    assert statuses(guarded, "/no", "/refuse") == [404, 429]


def test_outer_layer_does_not_hide_the_handler_that_the_extension_uses(app, make_guard):
    app.register_error_handler(429, lambda error: ("mine", 418))
    FlaskGuard(make_guard()).init_app(app)
    assert statuses(WSGIMiddleware(app, make_guard(name="outer")), "/refuse") == [418]


def test_app_that_has_served_can_still_be_guarded(app, protect):
    assert statuses(app, "/refuse") + statuses(protect(), "/refuse") == [500, 429]


def test_error_opens_the_breaker_and_a_broken_upload_does_not(protect):
    guarded, stream = protect(Rule("a", breaker={"min_calls": 1})), io.BytesIO()
    stream.close()
    environ = make_environ("/upload", "POST") | {"wsgi.input": stream, "wsgi.input_terminated": 1}
    assert call_wsgi(guarded, environ).status == 500
    assert statuses(guarded, "/refuse", "/fail", "/ok") == [429, 500, 503]


def test_test_client_that_never_closes_its_answers_leaks_no_slot(app, make_guard):
    FlaskGuard(make_guard(Rule("a", concurrency=1))).init_app(app)
    answers = [app.test_client().get("/ok") for _ in range(3)]
    assert [answer.status_code for answer in answers] == [200] * 3


def test_breaker_can_ignore_the_error_behind_a_500(protect):
    assert statuses(
        protect(Rule("a", breaker={"min_calls": 1, "ignore": ZeroDivisionError})), "/fail", "/ok"
    ) == [500, 200]
