import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from pyguard import Guard
from pyguard.testing import FakeClock
from tests.support.clients import ASGIClient, WSGIClient
from tests.support.servers import TIMEOUT

pytest_plugins = [
    "tests.support.processes",
    "tests.support.redis",
    "tests.support.released",
    "tests.support.twemproxy",
    "tests.support.zookeeper",
    "tests.support.markers",
]

# No test may reach the servers that a developer's own shell names.
for variable in ("PYGUARD_REDIS", "PYGUARD_ZOOKEEPER", "PYGUARD_ENABLED"):
    os.environ.pop(variable, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("timeout") is None:
            item.add_marker(pytest.mark.timeout(5 * TIMEOUT))


@pytest.fixture(autouse=True)
def state_dir(tmp_path, monkeypatch):
    """No test, nor a process that it starts, touches the machine's real state directory."""
    path = tmp_path / "state"
    monkeypatch.setenv("PYGUARD_STATE_DIR", str(path))
    return path


@pytest.fixture(autouse=True)
def no_views_of_other_tests(monkeypatch):
    """Django's view limits and exemptions are listed for the whole process."""
    for module, name in [("_decorators", "_limits"), ("_exemptions", "_unrouted")]:
        if loaded := sys.modules.get(f"pyguard.middleware.django.{module}"):
            monkeypatch.setattr(loaded, name, type(getattr(loaded, name))())


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def make_guard(clock):
    """Makes guards on the test's fake clock, unless given clock=None, and closes them after."""
    made = []

    def make(*rules, name="test", **options):
        made.append(Guard(name, rules, **{"clock": clock, "max_keys": 1000, **options}))
        return made[-1]

    yield make
    for guard in made:
        guard.close()


@pytest.fixture(params=[WSGIClient, ASGIClient], ids=["wsgi", "asgi"])
def serve(request, make_guard):
    """Takes what ``make_guard`` takes, and returns a client of the guarded app."""
    clients = []

    def make(*rules, **options):
        clients.append(request.param(make_guard(*rules, **options)))
        return clients[-1]

    yield make
    for client in clients:
        client.close()
