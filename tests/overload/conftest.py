import pytest

from pyguard import Overload, Rule
from tests.overload.simulated_pool import AppQueueDoor, AutoDoor
from tests.overload.simulation import HOPS, MAX_WAIT, EventLoop, Prefork


@pytest.fixture
def simulate(make_guard, clock, state_dir):
    """Runs calls through a simulated server: a pre-fork one of four workers, or one in HOPS."""

    def run(kind, calls, *rules, **settings):
        def guard():
            overload = Overload(MAX_WAIT, sampler=lambda: (0, 0), **settings)
            return make_guard(*rules, overload=overload, state_dir=state_dir)

        if kind in HOPS:
            return EventLoop(clock, guard(), HOPS[kind]).run(calls)
        return Prefork(clock, [guard() for _ in range(4)], kind == "counted").run(calls)

    return run


@pytest.fixture
def auto_door(make_guard, clock, monkeypatch):
    """Makes the door of a simulated pool that has a rule."""

    def make(pool_waiting, **settings):
        monkeypatch.setattr("pyguard._rules.registry.pool_waiting", pool_waiting)
        rules = Rule("all", concurrency="auto"), Rule("high", path="/high", priority="high")
        return AutoDoor(make_guard(*rules, **settings), clock)

    return make


@pytest.fixture
def plain_door(make_guard, clock, monkeypatch):
    """Makes the door of a simulated pool that has none."""

    def make(pool_waiting):
        monkeypatch.setattr("pyguard._rules.compiler.pool_waiting", pool_waiting)
        overload = Overload(MAX_WAIT, sampler=lambda: (0, 0))
        return AppQueueDoor(make_guard(overload=overload), clock)

    return make


@pytest.fixture(params=["auto", "no rule"])
def door(request, auto_door, plain_door):
    return auto_door if request.param == "auto" else plain_door
