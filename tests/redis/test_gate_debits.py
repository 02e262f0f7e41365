"""Debits of real requests: Redis ends up with a token for each one that is charged, and no more."""

from contextlib import closing

import pytest

from pyguard import Rule
from pyguard.middleware import WSGIMiddleware
from tests.redis.fleet import assert_spent
from tests.redis.hosts import connect, has_debits, make_host, state
from tests.support.clients import call_wsgi, make_environ
from tests.support.waiting import wait_until

__all__ = ["make_host"]

PREFLIGHT = {"Origin": "https://example.test", "Access-Control-Request-Method": "PUT"}


def view(environ, start_response):
    status = "401 Unauthorized" if environ["PATH_INFO"] == "/wrong" else "200 OK"
    start_response(status, [("Content-Type", "text/html")])
    yield b"body"


class Service:
    """One host, which runs ahead of Redis: by `exact=False`, or because of an outage."""

    def __init__(self, guard, server, proxy):
        self.guard, self.app = guard, WSGIMiddleware(view, guard)
        self._server, self._proxy = server, proxy

    def statuses(self, count, path="/", **parts):
        return [call_wsgi(self.app, make_environ(path, **parts)).status for _ in range(count)]

    def let_debits_land(self):
        """A refund can overtake a batch that is just leaving, and a full bucket would spill it."""
        wait_until(lambda: state(self.guard)["in_outage"] or not has_debits(self.guard))

    def assert_spent(self, **expected):
        if state(self.guard)["in_outage"]:
            self._proxy.restore()
            wait_until(lambda: not state(self.guard)["in_outage"])
        assert_spent([self._server], [self.guard], **expected)


@pytest.fixture(params=["connected", "in an outage"])
def start(request, redis_server, redis_proxy, make_host):
    def start(*rules):
        connect(guard := make_host(redis_proxy.url, *rules))
        if request.param == "in an outage":
            redis_proxy.cut()
            wait_until(lambda: guard.limiter("l", "1/day").peek() and state(guard)["in_outage"])
        return Service(guard, redis_server, redis_proxy)

    return start


def inexact(name, rate="100/day", **settings):
    return Rule(name, rate=rate, exact=False, **settings)


def test_only_the_statuses_that_are_charged_stay_debited(start):
    service = start(inexact("login", charge_when=lambda status: status == 401))
    for _ in range(3):
        assert service.statuses(1, "/wrong") == [401]
        service.let_debits_land()
        assert service.statuses(5) == [200] * 5
    service.assert_spent(login=3)


@pytest.mark.parametrize("wait", [0, "30ms"], ids=["at once", "after its batch has gone"])
def test_request_that_gets_no_slot_is_not_debited(start, wait):
    service = start(inexact("slow", concurrency=1, wait=wait))
    with closing(service.app(make_environ(), lambda *_: None)):
        service.let_debits_land()
        assert service.statuses(3) == [503] * 3
    service.assert_spent(slow=1)


@pytest.mark.parametrize("wait", [0, 1])
def test_request_that_an_exact_rule_refuses_is_not_debited(start, wait):
    service = start(inexact("a"), Rule("exact", rate="2/day", wait=wait), inexact("z"))
    assert service.statuses(1) == [200]
    service.let_debits_land()
    assert service.statuses(4) == [200, 429, 429, 429]
    service.assert_spent(a=2, exact=2, z=2)


def test_shadow_rule_is_debited_for_what_it_would_serve(start):
    service = start(inexact("trial", "20/day", shadow=True), inexact("real"))
    assert service.statuses(25) == [200] * 25
    service.assert_spent(trial=20, real=25)


def test_each_rate_of_a_callable_is_debited(start):
    rates = iter(["100/day", "200/day"] * 3)
    service = start(inexact("plan", lambda request: next(rates)))
    assert service.statuses(6) == [200] * 6
    service.assert_spent(plan=6)


def test_forged_preflight_is_debited(redis_server, redis_proxy, make_host):
    connect(guard := make_host(redis_proxy.url, inexact("api")))
    service = Service(guard, redis_server, redis_proxy)
    assert service.statuses(1, method="OPTIONS", headers=PREFLIGHT) == [200]
    service.assert_spent(api=1)


def test_reset_in_an_outage_forgives_what_was_spent_before_it(redis_server, redis_proxy, make_host):
    connect(guard := make_host(redis_proxy.url, Rule("api", rate="5/day")))
    redis_proxy.cut()
    wait_until(lambda: guard.limiter("l", "1/day").peek() and state(guard)["in_outage"])
    service = Service(guard, redis_server, redis_proxy)
    assert service.statuses(6) == [200] * 5 + [429]
    guard.reset()
    assert service.statuses(2) == [200] * 2
    service.assert_spent(api=2)
