import functools
import gc
import time
import weakref

import flask_login
import pytest
from flask import Blueprint, Flask, abort, g, request
from flask.views import MethodView
from flask_cors import CORS
from werkzeug.middleware.proxy_fix import ProxyFix

from pyguard import ConfigError, Overload, Overloaded, RateLimited, Refused, Rule
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import call_wsgi, make_environ

NOTHING = Rule("nothing", rate="0/day")
SHEDDING = {"overload": Overload(max_wait=0.25), "trusted_proxies": 1}


@pytest.fixture
def app():
    app = Flask(__name__)
    app.add_url_rule("/ok", "ok", lambda: "ok")
    return app


@pytest.fixture
def protect(app, make_guard):
    return lambda *rules, **options: FlaskGuard(make_guard(*rules, **options), app)


def get(app, target="/", **request):
    return call_wsgi(app, make_environ(target, **request))


def statuses(app, *targets, **request):
    return [get(app, target, **request).status for target in targets]


def as_users(app, *users, target="/"):
    return [get(app, target, headers={"User": user}).status for user in users]


def old():
    return {"X-Request-Start": f"t={time.time() - 60:.3f}"}


def login_required(view):
    @functools.wraps(view)
    def check(**kwargs):
        g.user = request.headers.get("User") or abort(401)
        return view(**kwargs)

    return check


def decorate(order, **decorators):
    def view():
        return {"ok": True}

    for name in reversed(order.split()):
        view = decorators[name](view)


ORDERS = ["route auth limit", "route limit auth", "limit route auth", "limit other route auth"]


@pytest.mark.parametrize("order", ORDERS)
def test_limit_by_address_counts_wrong_passwords_in_any_order(app, protect, order):
    fg = protect()
    limit, other = fg.limit("2/day"), fg.limit("9/day")
    decorate(order, route=app.get("/"), auth=login_required, limit=limit, other=other)
    assert as_users(app, "ann", "", "ann", "") == [200, 401, 429, 429]


@pytest.mark.parametrize("order", ORDERS)
def test_limit_with_a_callable_applies_once_in_any_order(app, protect, order):
    fg = protect()
    limit, other = fg.limit("2/day", key=lambda _: request.headers["User"]), fg.limit("9/day")
    decorate(order, route=app.get("/"), auth=login_required, limit=limit, other=other)
    assert as_users(app, "ann", "ann", "ann", "bob") == [200, 200, 429, 200]


@pytest.mark.parametrize("rest", [{}, {"cost": lambda _: 1}])
def test_limit_survives_a_decorator_that_hides_it(app, protect, rest):
    limit = protect().limit("1/day", **rest)
    decorate("route hide limit", route=app.get("/"), hide=lambda view: lambda: view(), limit=limit)
    assert statuses(app, "/", "/") == [200, 429]


def test_limit_below_authentication_sees_its_user(app, protect):
    limit = protect().limit("1/day", key="user")
    decorate("route auth limit", route=app.get("/"), auth=login_required, limit=limit)
    assert as_users(app, "ann", "", "", "bob", "ann") == [200, 401, 401, 200, 429]


@pytest.mark.parametrize("source", ["Flask-Login", "g.user", "callable"])
def test_user_is_found_and_anonymous_users_count_by_address(app, make_guard, source):
    class User(flask_login.UserMixin):
        def __init__(self, id):
            self.id = id

    def name():
        return request.headers["User"] or None

    fg = FlaskGuard(make_guard(), app, user=name if source == "callable" else None)
    if source == "Flask-Login":
        app.secret_key = "test"
        flask_login.LoginManager(app).request_loader(lambda _: name() and User(name()))
    elif source == "g.user":
        app.before_request(lambda: setattr(g, "user", name() and {"id": name()}))
    decorate("limit route", route=app.get("/"), limit=fg.limit("1/day", key="user"))
    assert as_users(app, "ann", "bob", "", "ann", "") == [200, 200, 200, 429, 429]
    assert get(app, headers={"User": ""}, peer="203.0.113.9").status == 200


def test_early_limit_comes_before_hooks_that_were_added_first(app, make_guard):
    app.before_request(lambda: abort(401))
    decorate("route limit", route=app.get("/"), limit=FlaskGuard(make_guard(), app).limit("1/day"))
    assert statuses(app, "/", "/") == [401, 429]


@pytest.mark.parametrize("key", ["ip", "user"])
@pytest.mark.parametrize("place", ["class", "decorators", "method", "as_view"])
def test_class_based_view(app, protect, place, key):
    limit = protect().limit("1/day", key=key)

    class Items(MethodView):
        decorators = (limit,) if place == "decorators" else ()

        def get(self):
            return "got"

        def post(self):
            return "posted"

        post = limit(post) if place == "method" else post

    view = (limit(Items) if place == "class" else Items).as_view("items")
    app.add_url_rule("/", view_func=limit(view) if place == "as_view" else view)
    assert statuses(app, "/", "/", method="POST") == [200, 429]
    assert get(app).status == (200 if place == "method" else 429)


@pytest.mark.parametrize("key", ["ip", "user"])
def test_async_view(app, protect, key):
    @app.get("/")
    @protect().limit("1/day", key=key)
    async def view():
        return "ok"

    assert statuses(app, "/", "/") == [200, 429]


@pytest.mark.parametrize("key", ["ip", "user"])
def test_blueprint_has_one_bucket_for_all_that_is_in_it(app, protect, key):
    outer, inner = Blueprint("outer", __name__), Blueprint("inner", __name__)
    outer.add_url_rule("/a", "a", lambda: "a")
    inner.add_url_rule("/b", "b", lambda: "b")
    outer.register_blueprint(inner, url_prefix="/inner")
    app.register_blueprint(outer, name="renamed")
    protect().limit("2/day", key=key)(outer)
    assert statuses(app, "/a", "/inner/b", "/inner/b", "/a", "/ok") == [200, 200, 429, 429, 200]


def test_views_have_buckets_of_their_own_unless_they_share_a_name(app, protect):
    fg = protect()
    app.get("/a", endpoint="a")(fg.limit("1/day")(lambda: "a"))
    app.get("/b", endpoint="b")(fg.limit("1/day")(lambda: "b"))
    for name in "cd":
        app.get(f"/{name}", endpoint=name)(fg.limit("1/day", name="both")(lambda: "shared"))
    assert statuses(app, "/a", "/b", "/c", "/d", "/a") == [200, 200, 200, 429, 429]


def test_refusal_by_a_view_keeps_nothing_and_all_limits_share_one_header(app, protect, clock):
    fg = protect(Rule("outer", rate="9/day", concurrency=1, breaker={"min_calls": 1}))

    @app.get("/")
    @fg.limit("1/minute", key="user")
    @fg.limit("5/day", concurrency=1, charge_when=lambda status: status == 200)
    def view():
        return "ok"

    assert statuses(app, "/", "/", "/") == [200, 429, 429]
    clock.advance(60)
    (line,) = get(app).headers.getlist("RateLimit")
    names, left = zip(*(item.split(";")[:2] for item in line.split(", ")), strict=True)
    assert (names[0], len(set(names)), left) == ('"outer"', 3, ("a=7", "a=3", "a=0"))


def test_slot_of_a_view_is_held_until_its_stream_is_closed(app, protect):
    app.get("/")(protect().limit(concurrency=1)(lambda: iter("ab")))
    body = app(make_environ(), lambda *_: None)
    assert get(app).status == 503
    body.close()
    assert statuses(app, "/", "/") == [200, 200]


def test_breaker_of_a_view_sees_its_errors(app, protect):
    app.get("/")(protect().limit(breaker={"min_calls": 1})(lambda: 1 / 0))
    assert statuses(app, "/", "/", "/ok") == [500, 503, 200]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rate": "5/minuet"},
        {"rate": "5/day", "keys": "ip"},
        {"rate": "5/day", "adaptive": True},
        {"rate": "5/day", "name": "nothing"},
        {"rate": "5/day", "name": "taken"},
    ],
)
def test_bad_limit_fails_at_start_up(protect, settings):
    fg = protect(NOTHING)
    fg.limit("1/day", name="taken")(lambda: "")
    with pytest.raises(ConfigError):
        fg.limit(**settings)(lambda: "")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"rate": "5/day", "priority": "low"}, "priority .* a Rule with a path"),
        ({"max_wait": 1}, "max_wait .* a Rule with a path"),
        ({"concurrency": 1, "key": "user"}, "key needs a rate or concurrency_per_key"),
    ],
)
def test_setting_that_would_do_nothing_on_a_view_says_where_it_belongs(protect, settings, advice):
    with pytest.raises(ConfigError, match=advice):
        protect().limit(**settings)


def argument(name, _=None):
    return request.args[name]


class Argument:
    def __init__(self, name):
        self.name = name

    def __call__(self, _):
        return argument(self.name)


def calling(function):
    return lambda _: function()


@pytest.mark.parametrize("name", [None, "login"])
@pytest.mark.parametrize(
    "make_key",
    [
        lambda name: lambda _: argument(name),
        lambda name: lambda _, name=name: argument(name),
        lambda name: functools.partial(argument, name),
        lambda name: calling({"a": lambda: argument("a"), "b": lambda: argument("b")}[name]),
        Argument,
    ],
)
def test_limits_that_differ_only_in_a_callable_all_apply(app, protect, make_key, name):
    fg, view = protect(), lambda: "ok"
    for field in "ab":
        view = fg.limit("1/day", name=name, key=make_key(field))(view)
    app.get("/")(view)
    assert statuses(app, "/?a=1&b=2", "/?a=1&b=3", "/?a=4&b=2", "/?a=5&b=6") == [200, 429, 429, 200]
    assert len(fg.guard.stats()["rules"]) == (1 if name else 2)


def test_key_may_be_a_parameter_of_the_route(app, protect, caplog):
    view = protect().limit("1/day", key="param:id")(lambda **_: "ok")
    app.get("/<int:id>")(app.get("/")(view))
    assert statuses(app, "/7", "/8", "/007", "/", "/") == [200, 200, 429, 200, 429]
    assert 'no parameter "id"' in caplog.text


def test_limit_on_a_bound_method_that_is_registered_already(app, protect):
    view = Argument("a")
    app.add_url_rule("/<_>", "argument", view.__call__)
    protect().limit("1/day")(view.__call__)
    assert statuses(app, "/x?a=1", "/x?a=1") == [200, 429]


def test_method_that_is_decorated_for_each_request_is_not_kept(app, protect):
    limit, made = protect().limit("2/day"), weakref.WeakSet()

    class Resource(MethodView):  # as Flask-RESTful applies its method_decorators
        def dispatch_request(self):
            made.add(self)
            return limit(self.get)()

        def get(self):
            return "ok"

    app.add_url_rule("/", view_func=Resource.as_view("resource"))
    assert statuses(app, "/", "/", "/") == [200, 200, 429]
    gc.collect()
    assert not made


def test_limit_on_an_app_that_was_never_given_to_the_extension_is_not_ignored(app, make_guard):
    app.testing = True
    app.get("/")(FlaskGuard(make_guard()).limit("1/day")(lambda: "ok"))
    with pytest.raises(ConfigError, match="init_app"):
        get(app)


def test_view_called_by_a_test_is_limited(app, protect):
    view = protect().limit("1/day")(lambda: "ok")
    with app.test_request_context():
        assert view() == "ok"
    with app.test_request_context(), pytest.raises(RateLimited):
        view()


@pytest.mark.parametrize("kind", ["guard", "dict", "file"])
def test_factory_takes_its_guard_from_the_config(make_guard, tmp_path, kind):
    fg, file = FlaskGuard(), tmp_path / "pyguard.toml"
    file.write_text('name = "shop"\nmax_keys = 1000')
    setting = {"guard": make_guard(), "dict": {"max_keys": 1000}, "file": file}[kind]

    def create_app():
        app = Flask("shop")
        app.config["PYGUARD"] = setting
        app.get("/")(fg.limit("2/day", key=lambda _: "all")(lambda: "ok"))
        fg.init_app(app)
        return app

    assert [get(create_app()).status for _ in range(3)] == [200, 200, 429]
    assert [counts["refused"] for counts in fg.guard.stats()["rules"].values()] == [1]


def test_missing_config_fails_at_start_up(app):
    with pytest.raises(ConfigError, match="PYGUARD"):
        FlaskGuard().init_app(app)


@pytest.fixture(params=["rule", "early", "late", "raised"])
def refusing(request, app, protect):
    """An app whose "/" is refused, in each place where that can happen."""

    def view():
        raise RateLimited(retry_after=60)

    fg = protect(Rule("a", rate="1/minute" if request.param == "rule" else "9/minute"))
    key = {"early": "ip", "late": "user"}.get(request.param)
    app.get("/")(fg.limit("1/minute", key=key)(view) if key else view)

    def ask(**more):
        get(app)
        return get(app, **more)

    return ask


@pytest.mark.parametrize("handled", [Refused, RateLimited, 429])
def test_refusal_reaches_the_apps_handler_and_hooks(app, refusing, handled):
    app.register_error_handler(Exception, lambda error: ("caught", 500))
    app.register_error_handler(handled, lambda error: ({"wait": error.retry_after}, 429))
    app.after_request(lambda response: response.headers.add("Hook", "ran") or response)
    answer = refusing()
    assert (answer.status, answer.json, answer.headers["Hook"]) == (429, {"wait": 60}, "ran")
    assert answer.headers.getlist("Retry-After") == ["60"]
    assert len(answer.headers.getlist("RateLimit")) == 1


def test_handler_of_503_gets_refusals_of_that_status(app, protect):
    def view():
        raise Overloaded

    protect()
    app.get("/")(view)
    app.register_error_handler(503, lambda error: (type(error.__cause__).__name__, 503))
    assert get(app).body == b"Overloaded"


@pytest.mark.parametrize("origin", ["https://a.test", "https://b.test"])
def test_flask_cors_decides_who_may_read_a_refusal(app, refusing, origin):
    CORS(app, origins=["https://a.test"], supports_credentials=True)
    headers = refusing(headers={"Origin": origin}).headers
    allowed = origin == "https://a.test"
    assert headers.getlist("Access-Control-Allow-Origin") == [origin] * allowed
    assert headers.getlist("Access-Control-Allow-Credentials") == ["true"] * allowed
    assert "Retry-After" in headers["Access-Control-Expose-Headers"]


def test_preflights_cost_nothing(app, protect):
    CORS(app)
    app.post("/")(protect().limit("1/day")(lambda: "ok"))
    asks = {"Origin": "https://a.test", "Access-Control-Request-Method": "POST"}
    found = [get(app, method=method, headers=asks).status for method in ["OPTIONS", "POST"] * 2]
    assert found == [200, 200, 200, 429]


@pytest.mark.parametrize("target", ["/ok", "/"])
def test_hook_that_counts_on_before_request_does_not_turn_a_refusal_into_a_500(
    app, protect, target
):
    app.get("/")(protect(Rule("none", path="/ok", rate="0/day")).limit("0/day")(lambda: "ok"))
    app.before_request(lambda: setattr(g, "began", 1))
    app.after_request(lambda response: g.began and response)
    assert get(app, target).json["status"] == 429


def test_shed_request_never_reaches_flask(app, protect):
    protect(**SHEDDING)
    seen = []
    app.teardown_request(seen.append)
    assert (get(app, "/ok", headers=old()).status, seen) == (503, [])


@pytest.mark.parametrize("place", ["above", "below", "class", "method", "blueprint"])
def test_exempt_view_skips_rules_and_shedding(app, protect, place):
    fg, blueprint = protect(NOTHING, **SHEDDING), Blueprint("health", __name__)

    class Health(MethodView):
        def get(self):
            return "ok"

        get = fg.exempt(get) if place == "method" else get

    if place in ("above", "below"):
        order = "exempt route" if place == "above" else "route exempt"
        decorate(order, exempt=fg.exempt, route=blueprint.get("/"))
    else:
        view = (fg.exempt(Health) if place == "class" else Health).as_view("health")
        blueprint.add_url_rule("/", view_func=view)
    app.register_blueprint(fg.exempt(blueprint) if place == "blueprint" else blueprint)
    assert get(app, headers={"Upgrade": "websocket", "Connection": "upgrade"}).status == 429
    assert statuses(app, "/", "/", "/ok", "/missing", headers=old()) == [200, 200, 503, 503]
    assert statuses(app, "/", "/ok") + statuses(app, "/", method="PUT") == [200, 429, 429]


def test_exempt_view_keeps_its_own_limit_and_made_up_paths_are_forgotten(app, protect):
    fg = protect(NOTHING, on_refusal=lambda *_: (429, {}, ""))
    decorate("route exempt limit", route=app.get("/"), exempt=fg.exempt, limit=fg.limit("1/day"))
    assert statuses(app, "/", "/") == [200, 429]
    statuses(app, *(f"/{number}" for number in range(2100)), "/" + "x" * 1000)
    hooks = app.extensions["pyguard.hooks"]
    assert 0 < len(hooks._exempt.known) < 100
    assert len(str(hooks._exempt.known)) < 100 * len(hooks._exempt.known)


@pytest.mark.parametrize("fix_first", [False, True])
def test_agrees_with_proxy_fix(app, protect, caplog, fix_first):
    def fix():
        app.wsgi_app = ProxyFix(app.wsgi_app)

    steps = [lambda: protect(Rule("a", rate="1/day")), fix]
    for step in reversed(steps) if fix_first else steps:
        step()
    hops = ["198.51.100.1", "192.0.2.7, 198.51.100.1", "198.51.100.2"]
    found = [get(app, "/ok", peer="10.0.0.1", headers={"X-Forwarded-For": hop}) for hop in hops]
    assert ([answer.status for answer in found], caplog.records) == ([200, 429, 200], [])


@pytest.mark.parametrize("name", [None, "login"])
@pytest.mark.parametrize("published_first", [False, True])
def test_published_rule_replaces_a_views_and_applies_nowhere_else(
    app, protect, name, published_first
):
    def view():
        return "ok"

    fg = protect()
    called = name or f"view:{__name__}.{view.__qualname__}"
    text = f'[[rules]]\nname = "{called}"\nrate = "2/day"'
    limit = fg.limit("9/day", name=name, key=lambda _: request.headers["User"])
    steps = [lambda: app.get("/")(limit(view)), lambda: fg.guard.publish(text)]
    for step in reversed(steps) if published_first else steps:
        step()
    assert as_users(app, "ann", "ann", "ann", "bob") == [200, 200, 429, 200]
    assert (statuses(app, *["/ok"] * 3), fg.guard.rules) == ([200] * 3, ())
    fg.guard.publish(None)
    assert "q=9" in get(app, headers={"User": "cy"}).headers["RateLimit-Policy"]


def test_rule_for_an_unknown_view_is_never_on_every_path(app, protect, make_guard):
    protect().guard.publish('[[rules]]\nname = "view:gone"\nrate = "0/day"')
    assert statuses(app, "/ok") == [200]
    with pytest.raises(ConfigError, match="view:"):
        make_guard(Rule("view:mine", rate="1/day"))


def test_served_request_leaves_no_cycle_in_its_environ(app, protect):
    app.get("/")(protect(Rule("a", rate="9/day")).limit("9/day", key="user")(lambda: "ok"))
    environ = make_environ()
    call_wsgi(app, environ)
    assert [key for key in environ if key.startswith("pyguard")] == []
