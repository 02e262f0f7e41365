"""A host that starts waits once for the fleet's live config."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import flask
import pytest

from pyguard import BreakerOpen, Guard, Overload, Rule
from pyguard._control import first_sync
from pyguard._native.gate.waiter import is_first_sync_over
from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from tests.control.fleet.hosts import RULES, calls, control_of
from tests.support.clients import ASGIClient, Connection, WSGIClient, make_scope
from tests.support.running import in_loop
from tests.support.servers import serve
from tests.support.waiting import wait_until

ROUTE = Rule("route", path="/route", breaker=True)
# A busy machine may need longer to connect than a host would wait.
PATIENT = """
from pyguard._control import first_sync
first_sync._LONGEST = 20 * 10**9
"""


@pytest.fixture
def new_host(fleet):
    def make(name=None, *, hosts=None, **settings):
        options = fleet.options(name, hosts=hosts)
        return fleet.enter_context(Guard("test", [ROUTE], **options, **settings))

    return make


@pytest.fixture
def configured(fleet, monkeypatch):
    """A fleet with live config, whose new hosts have a long timeout."""
    old = fleet.host(ROUTE)
    assert old.breaker("route").force("open")
    assert old.breaker("engine").force("open")
    assert old.publish(RULES.format("new") + '\npath = "/new"')
    monkeypatch.setattr(first_sync, "_LONGEST", 20 * 10**9)


@pytest.fixture
def silent(proxy):
    proxy.drop_replies = True
    return proxy.hosts


async def _app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body"})


async def _waits(guard, path):
    """Whether a request yields to other tasks before its answer."""
    turns, connection = [], Connection()
    asyncio.get_running_loop().call_soon(turns.append, "another task")
    await connection.run(ASGIMiddleware(_app, guard), make_scope(path))
    assert connection.response.status == 200
    return bool(turns)


@pytest.mark.usefixtures("configured")
@pytest.mark.parametrize("kind", [WSGIClient, ASGIClient])
def test_first_request_obeys_forced_breakers_and_published_rules(fleet, new_host, kind):
    first, second = kind(new_host()), kind(new_host())
    fleet.callback(first.close)
    fleet.callback(second.close)
    assert first.get("/route").status == 503
    assert second.statuses(2, "/new") == [200, 429]


@pytest.mark.usefixtures("configured")
def test_first_request_under_flask_obeys_a_forced_breaker(new_host):
    app = flask.Flask("app")
    app.add_url_rule("/route", "route", lambda: "ok")
    FlaskGuard(new_host()).init_app(app)
    assert app.test_client().get("/route").status_code == 503


@pytest.mark.usefixtures("configured")
@pytest.mark.parametrize("server", ["gunicorn-gevent --preload", "uwsgi", "uvicorn"])
def test_first_request_under_django_obeys_a_forced_breaker(fleet, tmp_path, server):
    kind, *options = server.split()
    app = "tests.control.fleet.starting_app:" + ("asgi" if kind == "uvicorn" else "wsgi")
    env = {"OPTIONS": json.dumps(fleet.options())}
    with serve(kind, app, tmp_path, workers=2, env=env, options=options) as running:
        assert running.get("/route").status == 503


@pytest.mark.usefixtures("configured")
def test_every_thread_of_every_worker_waits(new_host):
    clients = [WSGIClient(new_host("one")), WSGIClient(new_host("one"))] * 4
    with ThreadPoolExecutor(len(clients)) as threads:
        statuses = list(threads.map(lambda client: client.get("/new").status, clients))
    assert sorted(statuses) == [200] + [429] * 7


@pytest.mark.usefixtures("configured")
@pytest.mark.parametrize("patch", ["", "import gevent.monkey; gevent.monkey.patch_all()"])
def test_first_call_of_a_job_obeys_a_forced_breaker(fleet, patch):
    assert fleet.worker(prelude=patch + PATIENT).eval("calls(guard.breaker('engine'), 1)") == 0


@pytest.mark.usefixtures("configured")
@in_loop
async def test_first_call_of_a_coroutine_obeys_a_forced_breaker(new_host):
    with pytest.raises(BreakerOpen):
        await new_host().breaker("engine")(asyncio.sleep)(0)


@in_loop
async def test_host_waits_once_and_leaves_the_event_loop_running(new_host, silent):
    first, second = new_host("one", hosts=silent), new_host("one", hosts=silent)
    assert [await _waits(guard, "/") for guard in (first, first, second)] == [True, False, False]


@in_loop
async def test_exempt_request_does_not_wait_nor_does_a_call_that_it_makes(new_host, silent):
    guard = new_host(hosts=silent, exempt=["/healthz"])
    assert not await _waits(guard, "/healthz")
    assert await asyncio.to_thread(calls, guard.breaker("engine"), 1) == 1
    assert await _waits(guard, "/")  # so neither of those used the host's wait


@in_loop
async def test_plain_call_on_an_event_loop_does_not_wait(new_host, silent):
    guard = new_host(hosts=silent)
    assert calls(guard.breaker("engine"), 1) == 1
    assert await _waits(guard, "/")


def test_first_call_goes_through_while_another_thread_imports_trio(new_host, silent, monkeypatch):
    monkeypatch.setitem(sys.modules, "trio", ModuleType("trio"))
    assert calls(new_host(hosts=silent).breaker("engine"), 1) == 1


def test_wait_is_too_short_to_get_a_request_shed(new_host):
    guard = new_host(overload=Overload(max_wait=0.1))
    assert guard._parts.attachment.first_sync._longest == 50_000_000


def test_host_that_stopped_during_an_outage_waits_when_it_starts_again(fleet, configured, proxy):
    proxy.cut()
    job = fleet.worker("one", hosts=proxy.hosts)
    assert job.eval("calls(guard.breaker('engine'), 1)") == 1
    wait_until(lambda: job.eval("guard._parts.publisher.control.unavailable"))
    job.kill()
    # To the next process, any time is long ago.
    again = fleet.worker("one", prelude=PATIENT + "first_sync._RECENT = 0\n")
    assert again.eval("calls(guard.breaker('engine'), 1)") == 0


@in_loop
async def test_worker_that_starts_late_in_an_outage_does_not_wait(new_host, silent):
    first = new_host("one", hosts=silent)
    wait_until(lambda: control_of(first).unavailable)
    wait_until(lambda: is_first_sync_over(first._parts.attachment.host, 10**10))
    assert not await _waits(new_host("one", hosts=silent), "/")


@in_loop
async def test_request_that_is_cancelled_while_it_waits_takes_nothing(fleet, silent):
    options = fleet.options(hosts=silent) | {"redis_timeout": 0.1}
    guard = fleet.enter_context(Guard("test", [Rule("all", rate="1/hour")], **options))
    request = asyncio.create_task(_waits(guard, "/"))
    await asyncio.sleep(0)
    request.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request
    await _waits(guard, "/")


def test_wait_is_a_quarter_of_a_second_at_most(new_host, silent):
    assert new_host(hosts=silent)._parts.attachment.first_sync._longest == 250_000_000
