import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from wsgiref.util import FileWrapper

import django
import pytest
from django.http import HttpResponse
from django.test import RequestFactory, override_settings

from pyguard import ConfigError, Rule
from pyguard.middleware.django import GuardMiddleware
from tests.middleware.django.django_site import make_site
from tests.support.clients import Connection, call_asgi, call_wsgi, make_environ, make_scope
from tests.support.running import in_loop
from tests.support.waiting import wait_until, wait_until_async

SLOT = Rule("slot", concurrency=1)
FRAGILE = Rule("route", breaker={"min_calls": 1})

pytestmark = pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")


@pytest.fixture(params=["wsgi", "asgi"])
def connect(request):
    def connect(guard):
        site = make_site(guard, asgi=request.param == "asgi")
        if request.param == "asgi":
            return lambda *args, **more: asyncio.run(call_asgi(site, make_scope(*args, **more)))
        return lambda *args, **more: call_wsgi(site, make_environ(*args, **more))

    return connect


def test_limit_applies_under_a_mount_and_is_not_logged(connect, make_guard, caplog):
    get = connect(make_guard(Rule("one", path="/ok", rate="1/minute")))
    served, refused = get("/ok", mount="/api"), get("/ok", mount="/api")
    assert (served.body, served.headers["RateLimit-Policy"]) == (b"ok", '"one";q=1;w=60')
    assert (refused.status, refused.json["retry_after"]) == (429, 60)
    assert not [record for record in caplog.records if record.name == "django.request"]


def test_refusal_is_not_logged_without_djangos_private_shortcut(
    connect, make_guard, caplog, monkeypatch
):
    monkeypatch.delattr(
        "pyguard.middleware._frameworks.django_answers.RefusalResponse._has_been_logged"
    )
    get = connect(make_guard(Rule("none", path="/ok", rate="0/day")))
    assert [get("/ok").status, get("/missing").status] == [429, 404]
    assert [each.status_code for each in caplog.records if each.name == "django.request"] == [404]


@pytest.mark.parametrize("target", ["/refuse", "/refuse-async"])
def test_refusal_in_a_view_is_answered_and_not_logged(connect, make_guard, caplog, target):
    get = connect(make_guard(FRAGILE))
    assert (get(target).json["status"], get("/ok").status) == (503, 200)
    assert not [record for record in caplog.records if record.name == "django.request"]


def test_repeated_headers_of_on_refusal_are_all_sent(connect, make_guard):
    headers = [("Link", "<a>"), ("Link", "<b>"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    guard = make_guard(Rule("none", rate="0/day"), on_refusal=lambda *_: (429, headers, ""))
    sent = connect(guard)("/ok").headers
    assert sent["Link"] == "<a>, <b>"
    assert [line.strip() for line in sent.getlist("Set-Cookie")] == ["a=1", "b=2"]


@pytest.mark.parametrize("target", ["/ok", "/fail", "/missing", "/refuse", "/stream", "/file"])
def test_slot_returns(connect, make_guard, target):
    get = connect(make_guard(SLOT))
    get(target)
    assert get("/stream").body == b"ab"


def test_error_in_a_view_or_a_stream_opens_the_breaker(connect, make_guard):
    get = connect(make_guard(FRAGILE))
    assert [get("/fail").status, get("/ok").status] == [500, 503]
    get = connect(make_guard(FRAGILE))
    with pytest.raises(ZeroDivisionError):
        get("/broken-stream")
    assert get("/ok").status == 503


def test_broken_upload_does_not_open_the_breaker(make_guard):
    class Broken(io.BytesIO):
        def read(self, size):
            raise ConnectionResetError

    site = make_site(make_guard(FRAGILE))
    environ = make_environ("/upload", "POST", {"Content-Length": "9"}) | {"wsgi.input": Broken()}
    assert [call_wsgi(site, each).status for each in (environ, make_environ("/ok"))] == [500, 200]


@pytest.mark.parametrize("target", ["/stream", "/file"])
def test_stream_holds_its_slot_until_closed_and_a_file_keeps_sendfile(make_guard, target):
    site = make_site(make_guard(SLOT))
    body = site(make_environ(target) | {"wsgi.file_wrapper": FileWrapper}, lambda *_: None)
    assert isinstance(body, FileWrapper) == (target == "/file")
    assert call_wsgi(site, make_environ("/ok")).status == 503
    body.close()
    assert call_wsgi(site, make_environ("/ok")).status == 200


@in_loop
async def test_client_that_leaves_an_async_stream_frees_its_slot(make_guard):
    site, connection = make_site(make_guard(SLOT, FRAGILE), asgi=True), Connection()
    task = asyncio.create_task(connection.run(site, make_scope("/endless")))
    await wait_until_async(lambda: len(connection.sent) > 2)
    assert (await call_asgi(site, make_scope("/ok"))).status == 503
    connection.incoming.put_nowait({"type": "http.disconnect"})
    if django.VERSION < (5, 0):  # it does not listen for that, and ends when the server cancels it
        task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() or task.result()
    assert (await call_asgi(site, make_scope("/ok"))).status == 200


def test_request_waits_for_its_token(connect, make_guard, clock):
    guard = make_guard(Rule("a", rate="1/minute", wait=60))
    get = connect(guard)
    get("/ok")
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(get, "/ok") for _ in range(2)]
        wait_until(lambda: guard.stats()["rules"]["a"]["refused"])
        assert guard.stats()["rules"]["a"]["served"] == 1
        clock.advance(60)
        assert sorted(call.result().status for call in calls) == [200, 429]


def test_setting_may_be_a_dict(connect, clock):
    get = connect({"name": "shop", "rules": [Rule("none", rate="0/day")], "clock": clock})
    assert get("/ok").status == 429


@pytest.mark.parametrize("setting", [None, {}, [SLOT], {"name": "shop", "rule": []}])
def test_bad_setting_fails_at_start_up(setting):
    with pytest.raises(ConfigError):
        make_site(setting)


def test_breaker_can_ignore_the_error_behind_a_500(connect, make_guard):
    get = connect(make_guard(Rule("a", breaker={"min_calls": 1, "ignore": ZeroDivisionError})))
    assert [get("/fail").status, get("/ok").status] == [500, 200]


def test_headers_are_added_without_djangos_private_store(make_guard):
    def view(request):
        response = HttpResponse()
        response.headers = {}
        return response

    with override_settings(PYGUARD=make_guard(Rule("two", rate="2/minute"))):
        middleware = GuardMiddleware(view)
        middleware(RequestFactory().get("/"))  # a host's first may be left for `process_view`
        response = middleware(RequestFactory().get("/"))
    assert response.headers["RateLimit-Policy"] == '"two";q=2;w=60'
