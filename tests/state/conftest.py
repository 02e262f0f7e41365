import pytest


@pytest.fixture
def clock():
    """Guards here run on real time, and so keep their state in a file."""


@pytest.fixture
def spend(make_guard):
    """Starts a guard, and says whether it could take the day's one token."""

    def spend(**options):
        with make_guard(**options) as guard:
            return guard.limiter("daily", "1/day").allow()

    return spend


@pytest.fixture
def state_file(spend, state_dir):
    """A file that nobody has open, in which that token is spent."""
    assert spend()
    (path,) = state_dir.iterdir()
    return path
