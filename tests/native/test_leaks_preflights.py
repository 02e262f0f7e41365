"""As test_leaks.py, for preflights under Redis."""

from pyguard import Rule
from pyguard.middleware import WSGIMiddleware
from tests.native.test_leaks import PLENTY, PREFLIGHT, assert_flat
from tests.support.clients import call_wsgi, make_environ


def view(environ, start_response):
    start_response("200 OK", [("Allow", "PUT")] if environ["PATH_INFO"] == "/real" else [])
    return []


def test_real_and_forged_preflights_leak_nothing(make_guard, redis_server):
    rule = Rule("exact", rate=PLENTY, concurrency=9)
    guard = make_guard(rule, clock=None, redis=redis_server.url, redis_timeout=20)
    app = WSGIMiddleware(view, guard)

    def step():
        for path in ("/real", "/forged"):
            call_wsgi(app, make_environ(path, method="OPTIONS", headers=PREFLIGHT))
        call_wsgi(app, make_environ())  # it waits for Redis, so no call is left unanswered

    assert_flat(step)
