import pytest

from pyguard import Overload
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
