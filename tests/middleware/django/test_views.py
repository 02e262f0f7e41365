import asyncio
import threading
import uuid

import django
import pytest
from asgiref.sync import SyncToAsync, sync_to_async
from django.core import checks
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse
from django.test import Client, RequestFactory
from django.urls import path
from django.utils.decorators import method_decorator

from pyguard import ConfigError, Rule
from pyguard.middleware.django import exempt, get_guard, limit, native_request
from tests.middleware.django import django_project, django_site
from tests.middleware.django.django_project import (
    NOTHING,
    OURS,
    Token,
    api,
    inside_only,
    ok,
    ok_async,
    on_method,
    page,
    statuses,
)
from tests.support.clients import Connection, call_asgi, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until_async

# isort: split
# These read the settings, which django_site has made.
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.response import Response
from rest_framework.viewsets import ViewSet

configure, connect = django_project.configure, django_project.connect


def api_function(decorator):
    view = decorator(lambda request: Response("ok"))
    return api_view(["GET"])(authentication_classes([Token])(view))


def placements(make):
    return {
        "class": lambda d: d(make()).as_view(),
        "as_view": lambda d: d(make().as_view()),
        "method": lambda d: on_method(make(), d).as_view(),
        "method_decorator": lambda d: method_decorator(d, "get")(make()).as_view(),
        "dispatch": lambda d: method_decorator(d, "dispatch")(make()).as_view(),
    }


PLAIN = {
    "function": lambda d: d(ok),
    "async function": lambda d: d(ok_async),
    **placements(lambda: page(False)),
    **{f"async {name}": each for name, each in placements(lambda: page(True)).items()},
}
REST = {
    **{f"REST {name}": each for name, each in placements(api).items()},
    "REST below api_view": api_function,
    "REST above api_view": lambda d: d(api_function(lambda view: view)),
    "REST view set": lambda d: d(api(ViewSet)).as_view({"get": "get"}),
    "REST action": lambda d: on_method(api(ViewSet), d).as_view({"get": "get"}),
}
PLACES = PLAIN | REST
if django.VERSION < (5, 2):  # its method_decorator makes a sync method of an async one
    del PLACES["async method_decorator"]


@pytest.mark.parametrize("place", PLACES)
def test_limit_by_user(connect, caplog, place):
    get = connect(PLACES[place](limit("1/day", key="user")), Rule("outer", rate="9/day"))
    header = "Token" if place in REST else "User"
    answers = [get(headers={header: user}) for user in ("ann", "bob", "", "ann", "")]
    assert [answer.status for answer in answers] == [200, 200, 200, 429, 429]
    assert answers[-1].json["retry_after"] == 86400
    (line,) = answers[-1].headers.getlist("RateLimit")
    assert (line.startswith('"outer";a=6;'), line.count('"view-')) == (True, 1)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@inside_only
@pytest.mark.parametrize("place", PLACES)
def test_exempt_view_skips_rules(connect, place):
    get = connect(PLACES[place](exempt), NOTHING)
    assert [get(target).status for target in ("/", "/", "/ok", "/no")] == [200, 200, 429, 429]


@inside_only
def test_exemption_of_a_method_or_a_route_is_no_wider(connect):
    get = connect(on_method(page(False), exempt).as_view(), NOTHING)
    assert [get(method=method).status for method in ("GET", "HEAD", "POST")] == [200, 200, 429]
    exempt(ok)
    assert connect(ok, NOTHING)().status == 429


def test_limit_by_address_counts_requests_that_rest_framework_rejects(connect):
    from rest_framework.permissions import IsAuthenticated

    view = type("Private", (api(),), {"permission_classes": [IsAuthenticated]})
    get = connect(limit("1/day")(view).as_view())
    assert [get().status, get().status] == [403, 429]


def test_rest_frameworks_exception_handler_cannot_make_a_500_of_a_limit(connect):
    view = api()
    view.get_exception_handler = lambda self: lambda error, context: Response(status=500)
    assert connect(limit("0/day", key="user")(view).as_view())().status == 429


@pytest.mark.parametrize("place", REST)
def test_limit_applies_to_a_view_with_throttles_of_its_own(connect, monkeypatch, place):
    monkeypatch.setattr(ViewSet.__bases__[-1], "get_throttles", lambda self: [])
    get = connect(REST[place](limit("1/day", key="user")))
    assert [get(headers={"Token": user}).status for user in "aba"] == [200, 200, 429]


@pytest.mark.parametrize("place", ["class", "as_view"])
def test_user_of_a_rest_view_that_dispatches_asynchronously(connect, place):
    class Api(api()):
        view_is_async = True

        async def dispatch(self, request):
            return await sync_to_async(super().dispatch)(request)

    get = connect(placements(lambda: Api)[place](limit("1/day", key="user")))
    assert [get(headers={"Token": user}).status for user in "aba"] == [200, 200, 429]


@pytest.mark.parametrize("base", [api, lambda: api(ViewSet)])
def test_limit_on_as_view_changes_no_class(connect, base):
    view_class = base()
    view = view_class.as_view(*[{"get": "get"}] * issubclass(view_class, ViewSet))
    before = dict(vars(view_class))
    assert statuses(connect(limit("1/day", key="user")(view)), "/", "/") == [200, 429]
    assert vars(view_class) == before


@pytest.mark.parametrize("view", [ok, ok_async])
def test_callables_can_read_the_lazy_user_and_give_a_count_and_seconds(connect, view):
    def user(request):
        return native_request(request).user.pk

    limited = limit(lambda request: (2 if user(request) == "ann" else 1, 60), key=user)(view)
    get = connect(limited)
    found = [get(headers={"User": name}).status for name in ["ann"] * 3 + ["bob"] * 2]
    assert found == [200, 200, 429, 200, 429]


def test_classes_that_inherit_dispatch_have_buckets_of_their_own(make_guard, configure):
    configure(PYGUARD=make_guard())
    decorator = method_decorator([limit("1/day"), limit("5/day")], "dispatch")
    one, two = (decorator(type(name, (page(False),), {})).as_view() for name in ("One", "Two"))
    request = RequestFactory().get("/")
    assert [view(request).status_code for view in (one, two, one)] == [200, 200, 429]
    assert len(get_guard().stats()["rules"]) == 4


def test_callable_can_read_the_form(connect):
    view = limit("1/day", key=lambda request: native_request(request).GET["email"].lower())(ok)
    get = connect(view)
    assert [get(f"/?email={email}").status for email in "aAb"] == [200, 429, 200]


def test_key_may_be_a_parameter_of_the_route(connect, monkeypatch):
    view = limit("1/day", key="param:id")(django_site.user)
    monkeypatch.setattr(django_site, "urlpatterns", [path("<int:id>", view)])
    get = connect(None)
    assert [get(target).status for target in ("/7", "/8", "/007")] == [200, 200, 429]


def test_second_limit_with_the_name_of_the_first_is_logged_and_still_applies(connect, caplog):
    get = connect(limit("9/hour", name="login")(limit("1/day", name="login")(ok)))
    assert [get().status, get().status] == [200, 429]
    assert "with other settings" in caplog.text


@pytest.mark.parametrize("is_rule", [False, True])
@in_loop
async def test_sync_view_keeps_its_slot_after_its_client_has_left(configure, make_guard, is_rule):
    entered, may_return = [], threading.Event()

    def slow(request):
        entered.append(request.scope)
        if len(entered) == 1:
            may_return.wait(60)
        return HttpResponse("ok")

    guard = make_guard(*[Rule("one", concurrency=1)] * is_rule)
    configure(slow if is_rule else limit(concurrency=1)(slow), MIDDLEWARE=[OURS], PYGUARD=guard)
    site, connection = ASGIHandler(), Connection()
    task = asyncio.create_task(connection.run(site, make_scope()))
    try:
        await wait_until_async(lambda: entered)
        connection.incoming.put_nowait({"type": "http.disconnect"})
        if django.VERSION >= (5, 0):  # it listens for that, and cancels the request
            await wait_until_async(lambda: "pyguard.context" not in entered[0])
        assert (await call_asgi(site, make_scope())).status == 503
    finally:
        may_return.set()
    await task
    assert (await call_asgi(site, make_scope())).status == 200


def test_slot_and_breaker_of_a_view(connect):
    view = limit(concurrency=1, breaker={"min_calls": 1, "failure_rate": 0.1, "ignore": KeyError})
    get = connect(view(lambda request: HttpResponse(1 / int(dict(request.GET)["n"][0]))))
    found = [get(target).status for target in ("/?n=1", "/", "/?n=1", "/?n=0", "/?n=1", "/ok")]
    assert found == [200, 500, 200, 500, 503, 200]


@pytest.mark.parametrize("target", ["/refuse", "/refuse-async"])
def test_refusal_raised_in_a_view_is_answered(connect, target):
    get = connect(None, Rule("route", breaker={"min_calls": 1}))
    assert (get(target).json["status"], get("/ok").status) == (503, 200)


@inside_only
def test_rule_published_for_a_named_limit_is_not_on_other_paths(connect, make_guard):
    guard = make_guard()
    guard.publish('[[rules]]\nname = "login"\nrate = "0/day"')
    get = connect(limit("9/day", name="login")(ok), guard=guard)
    assert [get("/ok").status, get("/").status] == [200, 429]


def test_limit_at_odds_with_the_guard_is_logged_and_still_applies(connect, caplog):
    get = connect(limit("1/day", adaptive=True)(ok))
    assert [get().status, get().status] == [200, 429]
    assert caplog.text.count("needs the guard to have overload") == 1


@pytest.mark.parametrize("later", [[], [f"{django_project.__name__}.sync_only"]])
def test_served_request_makes_no_more_thread_hops_than_without_a_guard(
    configure, make_guard, monkeypatch, later
):
    hops, hop = [], SyncToAsync.__call__
    monkeypatch.setattr(SyncToAsync, "__call__", lambda *a, **k: hops.append(1) or hop(*a, **k))

    async def where(request):
        return HttpResponse(threading.current_thread().name)

    counts = []
    for view, middleware in [(where, later), (exempt(limit("9/day")(where)), [OURS, *later])]:
        configure(view, MIDDLEWARE=middleware, PYGUARD=make_guard())
        assert asyncio.run(call_asgi(ASGIHandler(), make_scope())).body == b"MainThread"
        counts.append(len(hops))
    assert counts[1] == 2 * counts[0]


@pytest.mark.parametrize("kind", [dict, str, type(None)], ids=["dict", "text", "path"])
def test_guard_is_built_once_for_all_test_clients(configure, tmp_path, clock, kind):
    file = tmp_path / "pyguard.toml"
    file.write_text('name = "shop"\nmax_keys = 1000\n[[rules]]\nname = "a"\nrate = "1/day"')
    table = {"name": "shop", "rules": [Rule("a", rate="1/day")], "clock": clock}
    configure(MIDDLEWARE=[OURS], PYGUARD={dict: table, str: str(file)}.get(kind, file))
    assert [Client().get("/ok").status_code for _ in range(2)] == [200, 429]
    assert get_guard() is get_guard()


COMMON = "django.middleware.common.CommonMiddleware"


@pytest.mark.parametrize(
    ("middleware", "setting", "settings", "found"),
    [
        (["django.middleware.security.SecurityMiddleware", OURS, COMMON], {}, {}, []),
        ([OURS], {"rules": [{"name": "a", "rate": "1/minuet"}]}, {}, ["E001"]),
        ([OURS, OURS], {}, {}, ["E002"]),
        ([OURS], {}, {"adaptive": True}, ["E003"]),
        ([OURS], {"rules": [NOTHING]}, {"name": "nothing"}, ["E003"]),
        ([COMMON], {}, {}, ["W001"]),
        ([COMMON, OURS], {}, {}, ["W002"]),
    ],
)
def test_system_checks(configure, clock, middleware, setting, settings, found):
    given = {"name": "shop", "clock": clock, "max_keys": 1000, **setting}
    configure(limit("1/day", **settings)(ok), MIDDLEWARE=middleware, PYGUARD=given)
    assert [message.id[-4:] for message in checks.run_checks(tags=["pyguard"])] == found


@pytest.mark.parametrize("decorator", [exempt, limit("1/day")])
def test_what_is_no_view_cannot_be_decorated(decorator):
    with pytest.raises(ConfigError):
        decorator(dict)


@pytest.mark.parametrize("cause", ["copied arguments", "own dispatch"])
def test_limit_that_cannot_wait_for_rest_frameworks_user_is_reported_once(connect, caplog, cause):
    by_user, cls = limit("1/day", key="user"), api()
    cls.__name__ = cls.__qualname__ = f"Api{uuid.uuid4().hex}"
    if cause == "copied arguments":
        view = cls.as_view()
        view.view_initkwargs = {}
        view = by_user(view)
    else:

        def dispatch(self, request):
            self.perform_authentication(self.initialize_request(request))
            return HttpResponse("ok")

        cls.dispatch = dispatch
        view = by_user(cls).as_view()
    assert statuses(connect(view), "/", "/") == [200, 200]
    assert caplog.text.count("was skipped") == 1


def test_request_that_is_denied_before_a_limit_is_not_reported(connect, caplog):
    cls = api()
    cls.check_permissions = lambda self, request: request.user.pk or self.permission_denied(request)
    get = connect(limit("1/day", key="user")(cls.as_view()))
    found = [get(headers={"Token": name}).status for name in ("", "ann", "bob", "ann")]
    assert found == [403, 200, 200, 429]
    assert "was skipped" not in caplog.text
