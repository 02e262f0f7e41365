"""The extension among Flask's hooks, error handlers and other extensions."""

import inspect

import flask_restful
import flask_restx
import pytest
from flask import Blueprint, Flask, abort, g, has_app_context, request, stream_with_context
from flask.sessions import SessionInterface
from flask.views import MethodView
from flask_cors import CORS, cross_origin
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response

from pyguard import BreakerOpen, RateLimited, Refused, Rule
from pyguard.middleware import WSGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import call_wsgi, make_environ

PREFLIGHT = {"Origin": "https://a.test", "Access-Control-Request-Method": "POST"}


class SDKError(Exception):
    pass


def refuse():
    raise RateLimited(retry_after=60)


def refuse_in_an_sdk():
    try:
        refuse()
    except Refused as refusal:
        raise SDKError("connection error") from refusal


def get(app, target="/", **request):
    return call_wsgi(app, make_environ(target, **request))


def statuses(app, *targets, **request):
    return [get(app, target, **request).status for target in targets]


@pytest.fixture
def app():
    return Flask(__name__)


@pytest.fixture
def fg(app, make_guard):
    return FlaskGuard(make_guard(Rule("rule", path="/rule", rate="1/minute")), app)


@pytest.fixture
def refusing(app, fg):
    """Paths that are refused at their second request, each in another place."""
    app.get("/rule", endpoint="rule")(lambda: "ok")
    app.get("/early", endpoint="early")(fg.limit("1/minute")(lambda: "ok"))
    fg.limit("1/minute", key="user")(app.get("/late", endpoint="late")(lambda: "ok"))
    app.get("/raised")(refuse)
    app.get("/wrapped")(refuse_in_an_sdk)
    app.before_request(lambda: refuse_in_an_sdk() if request.path == "/hook" else None)
    return ["/rule", "/early", "/late", "/raised", "/wrapped", "/hook"]


def test_no_method_of_the_app_is_replaced(app, fg, refusing):
    app.get("/free", endpoint="free")(fg.exempt(lambda: "ok"))
    views = dict(app.view_functions)
    statuses(app, *refusing, "/free")
    assert statuses(app, *refusing, "/free", "/missing") == [429] * 6 + [200, 404]
    assert [name for name in vars(app) if callable(getattr(Flask, name, None))] == ["wsgi_app"]
    assert app.view_functions == views


@pytest.mark.parametrize("testing", [False, True])
def test_handler_of_http_errors_gets_every_refusal(app, refusing, caplog, testing):
    app.testing = testing
    app.register_error_handler(Exception, lambda error: ("caught", 500))

    @app.errorhandler(HTTPException)
    def as_json(error):
        return {"name": error.name, "cause": type(error.__cause__).__name__}, error.code

    statuses(app, *refusing)
    for answer in (get(app, target) for target in refusing):
        assert answer.json == {"name": "Too Many Requests", "cause": "RateLimited"}
        assert (answer.status, answer.headers.getlist("Retry-After")) == (429, ["60"])
    assert not caplog.records


def test_more_specific_handlers_and_on_refusal_come_before_that_of_http_errors(app, make_guard):
    def unavailable():
        raise BreakerOpen

    def on_refusal(request, refusal):
        return (429, {}, "on_refusal") if request.path == "/mine" else None

    FlaskGuard(make_guard(on_refusal=on_refusal), app)
    app.get("/mine")(app.get("/usual")(refuse))
    app.get("/open")(unavailable)
    app.register_error_handler(HTTPException, lambda error: ("any", error.code))
    app.register_error_handler(503, lambda error: ("503", 503))
    bodies = [get(app, target).body for target in ("/mine", "/usual", "/open")]
    assert bodies == [b"on_refusal", b"any", b"503"]


@pytest.mark.parametrize("view", [refuse, refuse_in_an_sdk])
def test_blueprints_handler_of_all_errors_gets_no_refusal(app, fg, view):
    blueprint = Blueprint("api", __name__)
    blueprint.get("/")(view)
    blueprint.get("/fail", endpoint="fail")(lambda: 1 / 0)
    blueprint.register_error_handler(Exception, lambda error: ("caught", 418))
    app.register_blueprint(blueprint)
    assert statuses(app, "/", "/fail") == [429, 418]


def test_handler_of_the_sdks_own_error_keeps_it(app, fg):
    app.get("/")(refuse_in_an_sdk)
    app.register_error_handler(SDKError, lambda error: ("from the cache", 200))
    assert statuses(app, "/") == [200]


@pytest.mark.parametrize("setting", [None, "TRAP_HTTP_EXCEPTIONS", "DEBUG", "TESTING"])
@pytest.mark.parametrize("handled", [None, 500, Exception, HTTPException])
def test_other_errors_end_as_they_do_without_a_guard(make_guard, setting, handled):
    def outcomes(is_guarded):
        app = Flask(__name__)
        app.config[setting or "OTHER"] = True
        if is_guarded:
            FlaskGuard(make_guard(), app)
        if handled:
            app.register_error_handler(handled, lambda error: (type(error).__name__, 418))
        app.get("/fail", endpoint="fail")(lambda: 1 / 0)
        app.get("/abort", endpoint="abort")(lambda: abort(403))
        app.get("/key", endpoint="key")(lambda: request.args["missing"])
        app.get("/folder/", endpoint="folder")(lambda: "ok")
        for target in ("/fail", "/abort", "/key", "/missing", "/folder"):
            try:
                yield get(app, target)[::2]
            except Exception as error:
                yield type(error)

    assert list(outcomes(True)) == list(outcomes(False))


@pytest.mark.parametrize("refusal", [refuse, refuse_in_an_sdk])
@pytest.mark.parametrize("wrap", [iter, stream_with_context])
def test_refusal_before_the_first_chunk_is_one_clean_answer(app, fg, refusal, wrap):
    app.get("/")(lambda: (wrap(refusal() for _ in "a"), {"Content-Disposition": "attachment"}))
    answer = get(app)
    assert (answer.status, answer.json["retry_after"]) == (429, 60)
    assert "Content-Disposition" not in answer.headers


def test_early_limit_comes_before_url_value_preprocessors(app, make_guard):
    app.url_value_preprocessor(lambda *_: abort(404))
    app.get("/")(FlaskGuard(make_guard(), app).limit("1/day")(lambda: "ok"))
    assert statuses(app, "/", "/") == [404, 429]


@pytest.mark.parametrize("key", [None, "user"])
def test_app_with_no_early_limit_runs_no_hook_until_it_has_one(app, fg, key):
    view = app.get("/")(fg.limit("9/day", key=key)(lambda: "ok") if key else lambda: "ok")
    assert statuses(app, "/") == [200]
    assert not any([*app.url_value_preprocessors.values(), *app.before_request_funcs.values()])
    fg.limit("1/day")(view)
    assert statuses(app, "/", "/") == [200, 429]


def test_rules_refusal_leaves_no_context_if_the_session_cannot_be_opened(app, make_guard):
    app.session_interface = type("Down", (SessionInterface,), {"open_session": lambda *_: 1 / 0})()
    app.after_request(lambda response: response)  # or no context would be made
    FlaskGuard(make_guard(Rule("nothing", rate="0/day")), app)
    assert statuses(app, "/") == [429]
    assert not has_app_context()


def test_early_refusal_leaves_nothing_in_an_environ_that_is_used_again(app, fg, clock):
    app.get("/")(fg.limit("1/minute")(lambda: "ok"))
    environ = make_environ()
    assert [call_wsgi(app, environ).status for _ in range(2)] == [200, 429]
    clock.advance(60)
    assert call_wsgi(app, environ).status == 200


def test_blueprints_limit_holds_in_a_request_that_a_test_dispatches(app, fg):
    blueprint = fg.limit("0/day")(Blueprint("api", __name__))
    blueprint.get("/")(lambda: "ok")
    app.register_blueprint(blueprint)
    with app.test_request_context() as context:
        takes_context = inspect.signature(app.full_dispatch_request).parameters
        assert app.full_dispatch_request(*[context] * len(takes_context)).status_code == 429


@pytest.mark.parametrize("key", ["ip", "user"])
@pytest.mark.parametrize("layer", ["another extension", "WSGIMiddleware"])
def test_limits_hold_under_any_layer_of_the_guard(app, make_guard, layer, key):
    guard = make_guard()
    limit = FlaskGuard(guard).limit("1/day", key=key)
    app.get("/function")(limit(lambda: "ok"))
    page = limit(type("Page", (MethodView,), {"get": lambda self: "ok"}))
    app.add_url_rule("/class", view_func=page.as_view("page"))
    if layer == "WSGIMiddleware":
        app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)
    else:
        FlaskGuard(guard, app)
    assert statuses(app, *["/class", "/function"] * 2) == [200, 200, 429, 429]


def in_a_closure(app):
    return lambda environ, start_response: app(environ, start_response)


def with_a_copied_environ(app):
    return lambda environ, start_response: app(dict(environ), start_response)


def buffered(app):
    return lambda environ, start_response: Response.from_app(app, environ, True)(
        environ, start_response
    )


def mounted(app):
    return DispatcherMiddleware(Flask("other"), {"/app": app})


HIDING = [in_a_closure, with_a_copied_environ, buffered, mounted]


@pytest.mark.parametrize("has_handler", [False, True])
@pytest.mark.parametrize("hide", HIDING)
def test_limit_holds_in_an_app_hidden_from_the_middleware(
    app, make_guard, caplog, hide, has_handler
):
    guard = make_guard()
    view = FlaskGuard(guard).limit("1/day")(lambda: "ok")
    app.get("/")(app.get("/app/")(view))
    if has_handler:
        app.register_error_handler(Exception, lambda error: ("caught", 500))
    assert statuses(WSGIMiddleware(hide(app), guard), *["/app/"] * 3) == [200, 429, 429]
    assert not caplog.records


@pytest.mark.parametrize("hide", HIDING)
def test_views_refusal_is_answered_in_an_app_hidden_from_the_middleware(app, make_guard, hide):
    app.get("/")(app.get("/app/")(refuse))
    assert statuses(WSGIMiddleware(hide(app), make_guard()), "/app/") == [429]


def test_blueprints_late_limit_comes_after_the_hooks_of_nested_blueprints(app, fg):
    outer, inner = Blueprint("outer", __name__), Blueprint("inner", __name__)
    inner.before_request(lambda: setattr(g, "user", request.args["as"]))
    inner.get("/", endpoint="inner")(lambda: "ok")
    outer.get("/outer", endpoint="outer")(lambda: "ok")
    outer.register_blueprint(inner)
    app.register_blueprint(fg.limit("1/day", key="user")(outer))
    assert statuses(app, "/?as=ann", "/?as=bob", "/?as=ann") == [200, 200, 429]


def test_request_that_a_rule_refuses_reaches_no_layer_inside_the_guard(app, make_guard):
    app.wsgi_app = lambda environ, start_response: start_response("200 OK", []) and [b"inner"]
    FlaskGuard(make_guard(Rule("nothing", rate="0/day")), app)
    assert statuses(app, "/") == [429]


@pytest.mark.parametrize("hook", ["after_request", "teardown_request"])
def test_hook_that_fails_on_a_rules_refusal_is_logged_once(app, make_guard, caplog, hook):
    app.testing = True
    FlaskGuard(make_guard(Rule("nothing", rate="0/day")), app)
    getattr(app, hook)(lambda _: g.began)
    assert statuses(app, "/", "/") == [429, 429]
    assert [record.name for record in caplog.records] == ["pyguard"]


@pytest.mark.parametrize("api_first", [False, True])
@pytest.mark.parametrize("library", [flask_restful, flask_restx])
def test_rest_extensions_keep_their_errors_and_get_no_refusal(
    app, make_guard, caplog, library, api_first
):
    api = library.Api(app) if api_first else None
    fg = FlaskGuard(make_guard(Rule("rule", path="/rule", rate="1/day")), app)
    api = api or library.Api(app)

    def add(name, get, **more):
        api.add_resource(type(name, (library.Resource,), {"get": get, **more}), f"/{name}")

    add("rule", lambda self: {})
    add("early", lambda self: {}, decorators=[fg.limit("1/day")])
    add("late", fg.limit("1/day", key="user")(lambda self: {}))
    shared = {"get": lambda self: {}, "method_decorators": [fg.limit("1/day", key="user")]}
    add("one", **shared)
    add("other", **shared)
    add("wrapped", lambda self: refuse_in_an_sdk())
    add("fail", lambda self: 1 / 0)
    limited = ["/rule", "/early", "/late", "/one", "/other"]
    assert statuses(app, *limited, *limited, "/wrapped") == [200] * 5 + [429] * 6
    assert not caplog.records
    assert get(app, "/fail").json == {"message": "Internal Server Error"}


def test_exemption_may_be_among_method_decorators(app, make_guard):
    fg = FlaskGuard(make_guard(Rule("nothing", rate="0/day")), app)
    members = {"get": lambda self: {}, "method_decorators": {"get": [fg.exempt]}}
    flask_restful.Api(app).add_resource(type("Health", (flask_restful.Resource,), members), "/")
    assert statuses(app, "/", "/missing") == [200, 429]


@pytest.mark.parametrize("key", ["ip", "user"])
@pytest.mark.parametrize("in_blueprint", [False, True])
def test_forged_preflight_pays_in_full_if_the_view_runs(app, fg, key, in_blueprint):
    CORS(app)
    owner, runs = Blueprint("api", __name__) if in_blueprint else app, []
    view = fg.limit("2/hour", key=key)(lambda: runs.append(1) or "")
    owner.route("/", methods=["POST", "OPTIONS"])(view)
    if in_blueprint:
        app.register_blueprint(owner)
    found = statuses(app, *["/"] * 3, method="OPTIONS", headers=PREFLIGHT)
    assert (found, len(runs)) == ([200, 200, 429], 2)


@pytest.mark.parametrize("answered_by", ["Flask", "cross_origin", "a hook"])
def test_preflight_that_the_view_never_sees_is_free(app, fg, answered_by):
    view = fg.limit("1/day")(lambda: "ok")
    if answered_by == "a hook":
        allow = {"Access-Control-Allow-Origin": "*"}
        app.before_request(lambda: ("", 204, allow) if request.method == "OPTIONS" else None)
    methods = ["POST", "OPTIONS"] if answered_by == "a hook" else ["POST"]
    app.route("/", methods=methods)(cross_origin()(view) if answered_by == "cross_origin" else view)
    assert max(statuses(app, "/", "/", method="OPTIONS", headers=PREFLIGHT)) < 300
    assert statuses(app, "/", "/", method="POST") == [200, 429]
