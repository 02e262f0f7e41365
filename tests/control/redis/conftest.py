import pytest


@pytest.fixture
def fleet(redis_fleet):
    return redis_fleet
