import pytest

from tests.control.fleet.hosts import ZooKeeperFleet


@pytest.fixture
def bare_fleet(tmp_path, clock):
    """For a test that brings its own server to ``use``."""
    with ZooKeeperFleet(tmp_path, clock) as fleet:
        yield fleet


@pytest.fixture
def fleet(zookeeper_fleet):
    return zookeeper_fleet
