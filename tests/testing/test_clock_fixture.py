"""The fixture ``pyguard_clock``, in users' own suites."""

from pyguard import Guard

SHOP = """
import flask
from pyguard import Guard, Rule
from pyguard.middleware.flask import FlaskGuard

guard = Guard("shop", [Rule("address", rate="2/minute")], max_keys=1000)
app = flask.Flask(__name__)
app.add_url_rule("/", "index", lambda: "ok")
FlaskGuard(guard, app)

def statuses(count):
    return [app.test_client().get("/").status_code for _ in range(count)]

def fail(breaker):
    with breaker.permit() as permit:
        permit.fail()
"""


def test_it_moves_every_kind_of_limit_of_a_guard_made_at_import(run):
    suite = """
        from datetime import datetime
        import pytest
        from pyguard import Guard
        from shop import fail, guard, statuses

        daily = guard.limiter("daily", "1/day", window="calendar")
        monthly = guard.limiter("monthly", "1/month", window="calendar", timezone="Europe/Berlin")
        engine = guard.breaker("engine", consecutive_failures=1, recovery="1h")

        @pytest.mark.parametrize("_", range(2))
        def test_rule(pyguard_clock, _):
            assert statuses(3) == [200, 200, 429]
            pyguard_clock.advance(29.999)
            assert statuses(1) == [429]
            pyguard_clock.advance("1ms")
            assert statuses(2) == [200, 429]

        @pytest.mark.parametrize("_", range(2))
        def test_each_test_begins_at_midnight(pyguard_clock, _):
            assert daily.allow()
            pyguard_clock.advance(86399)
            assert not daily.allow()
            pyguard_clock.advance(1)
            assert daily.allow()
            pyguard_clock.advance("5h")

        @pytest.mark.pyguard_clock(start=datetime(2031, 2, 28, 22, 59))
        def test_chosen_date(pyguard_clock):
            assert [monthly.allow(), monthly.allow()] == [True, False]
            pyguard_clock.advance("1m")
            assert monthly.allow()

        @pytest.mark.pyguard_clock(start=datetime(2031, 2, 28, 23, 59))
        def test_marker_alone():
            assert daily.allow()
            assert daily.peek().retry_after == 60

        def test_breaker(pyguard_clock):
            fail(engine)
            assert engine.state == "open"
            pyguard_clock.advance("1h")
            assert engine.state == "half_open"

        def test_block(pyguard_clock):
            guard.block("127.0.0.1", "1d")
            assert statuses(1) == [403]
            pyguard_clock.advance("1d")
            assert statuses(1) == [200]

        @pytest.fixture
        def spent():
            assert statuses(2) == [200, 200]

        def test_earlier_fixtures_are_on_it_too(spent, pyguard_clock):
            assert statuses(1) == [429]

        def test_guard_made_in_the_test(pyguard_clock):
            once = Guard("other", max_keys=10).limiter("once", "1/hour")
            assert [once.allow(), once.allow()] == [True, False]
            pyguard_clock.advance("1h")
            assert once.allow()
    """
    assert "10 passed" in run("-m pytest --strict-markers", shop=SHOP, test_shop=suite)


def test_real_clock_comes_back_even_after_a_failure(run):
    suite = """
        import time, pytest
        from pyguard import Guard, Overload, Rule
        from shop import fail, guard

        quick = guard.limiter("quick", (1, 0.05))
        daily = guard.limiter("daily", "1/day", window="calendar")
        engine = guard.breaker("engine", consecutive_failures=1, recovery="50ms")
        cpu, samples, made = [0], [], []
        overload = Overload(None, sampler=lambda: samples.append(1) or (cpu[0], 0))
        loaded = Guard("loaded", [Rule("all", rate="9/second", adaptive=True)], overload=overload)

        def wait_until(condition):
            end = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < end
                time.sleep(0.005)

        @pytest.mark.xfail(raises=ZeroDivisionError, strict=True)
        def test_far_ahead(pyguard_clock):
            made.append(Guard("other", max_keys=10).limiter("quick", (1, 0.05)))
            assert loaded.scale == 1
            wait_until(lambda: pyguard_clock.advance("1h") or len(samples) > 2)
            assert quick.allow() and daily.allow() and made[0].allow()
            fail(engine)
            engine.force("open", "1h")
            1 / 0

        @pytest.mark.pyguard_keep_state
        def test_time_passes():
            for limiter in quick, made[0]:
                assert limiter.allow()
                wait_until(limiter.allow)
            assert daily.allow()
            ends = time.time() + daily.peek().retry_after
            assert abs((ends + 43200) % 86400 - 43200) < 30
            assert engine.state == "closed"
            fail(engine)
            wait_until(lambda: engine.state == "half_open")
            cpu[0] = 1
            wait_until(lambda: loaded.scale < 1)
    """
    assert "1 passed, 1 xfailed" in run("-m pytest", shop=SHOP, test_shop=suite)


def test_it_moves_djangos_guard_which_is_made_at_the_first_request(run):
    suite = """
        import django, pytest
        from django.conf import settings
        from django.http import HttpResponse
        from django.test import Client
        from django.urls import path
        from pyguard.middleware.django import limit

        settings.configure(
            ROOT_URLCONF=__name__,
            ALLOWED_HOSTS=["*"],
            MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware"],
            PYGUARD={"name": "site", "max_keys": 100},
        )
        django.setup()
        urlpatterns = [path("", limit("1/hour")(lambda request: HttpResponse()))]

        @pytest.mark.parametrize("_", range(2))
        def test_view(pyguard_clock, _):
            assert [Client().get("/").status_code for _ in range(2)] == [200, 429]
            pyguard_clock.advance("1h")
            assert Client().get("/").status_code == 200
    """
    assert "2 passed" in run("-m pytest", test_site=suite)


def test_guards_with_a_clock_or_a_place_of_their_own_are_left_alone(run):
    suite = """
        import service
        from pyguard import Guard

        def test_alone(pyguard_clock, tmp_path):
            placed = Guard("shop", state_dir=tmp_path / "a", max_keys=10)
            asked = Guard("shop", state_dir=tmp_path / "b", max_keys=10, clock=pyguard_clock)
            limiters = [service.faked, *(each.limiter("sms", "2/day") for each in (placed, asked))]
            assert list(map(service.spend, limiters)) == [2, 2, 2]
            pyguard_clock.advance("1d")
            assert list(map(service.spend, limiters)) == [0, 0, 2]
    """
    run("-m pytest", test_shop=suite)


def test_guard_made_before_the_plugin_never_writes_a_fake_time(run):
    suite = """
        import service

        def test_early(pyguard_clock):
            assert service.spend(service.sms) == 2
            pyguard_clock.advance("1d")
            assert service.spend(service.sms) == 0
    """
    run("-m pytest -p service", test_shop=suite)
    with Guard("shop", max_keys=1000) as guard:
        assert 0 < guard.limiter("sms", "2/day").peek().retry_after < 43200


def test_deadline_of_a_response_left_open_can_still_be_read(run):
    suite = """
        import gc, pyguard
        from werkzeug.test import create_environ
        from pyguard.middleware import WSGIMiddleware

        def app(environ, start_response):
            start_response("200 OK", [])
            yield from (b"a", b"b")

        guard = pyguard.Guard("shop", [pyguard.Rule("all", deadline="10s")], max_keys=10)
        left_open = []

        def test_first(pyguard_clock):
            left_open.append(WSGIMiddleware(app, guard)(create_environ(), lambda *_: None))
            pyguard_clock.advance(4)
            assert pyguard.time_left() == 6

        def test_second():
            gc.collect()
            assert pyguard.time_left() == 6
    """
    run("-m pytest", test_shop=suite)


def test_mistakes_are_named(run):
    suite = """
        import pytest

        @pytest.mark.pyguard_keep_state
        def test_kept(pyguard_clock): pass

        @pytest.mark.pyguard_clock(start="2030-01-01")
        def test_text(pyguard_clock): pass
    """
    output = run("-m pytest", passes=False, test_shop=suite)
    assert "pyguard_clock cannot be used under pyguard_keep_state" in output
    assert 'start "2030-01-01": must be a datetime' in output
