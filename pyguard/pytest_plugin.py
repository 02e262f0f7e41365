"""The pytest plugin, which gives each test fresh state. ``-p no:pyguard`` turns it off.

pytest loads it wherever pyguard is installed, so it creates no file until a guard is made.
"""

import os
import warnings
from collections.abc import Generator

import pytest

from pyguard.config.clock import FakeClock
from pyguard.testing._lent_clock import lent_clock
from pyguard.testing._sandbox import Sandbox, guards_outside

_SANDBOX = pytest.StashKey[Sandbox]()
_EARLY = pytest.StashKey[list[str]]()
_IGNORED = pytest.StashKey[set[str]]()


def _enter(config: pytest.Config) -> None:
    if _SANDBOX not in config.stash:
        config.stash[_EARLY] = guards_outside()
        config.stash[_IGNORED] = set()
        config.stash[_SANDBOX] = Sandbox(config.stash[_IGNORED].add)
        config.add_cleanup(config.stash[_SANDBOX].close)


# A wrapper comes before conftest.py, and before pytest-django imports the settings.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    _enter(early_config)
    yield


def pytest_configure(config: pytest.Config) -> None:
    _enter(config)  # if a conftest.py named this plugin, the hook above was never called
    if root := config.getoption("basetemp", None) or os.environ.get("PYTEST_DEBUG_TEMPROOT"):
        config.stash[_SANDBOX].note_temporary(root)
    config.addinivalue_line(
        "markers", "pyguard_keep_state: start with the buckets and breakers that the last test left"
    )
    config.addinivalue_line(
        "markers", "pyguard_clock(start): the date at which the fixture pyguard_clock begins"
    )
    for name in config.stash[_EARLY]:
        message = f"guard {name!r} was made before pyguard's plugin loaded, and is not isolated"
        config.issue_config_time_warning(pytest.PytestConfigWarning(message), stacklevel=2)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Report ignored servers in the warnings summary. ``-W error`` does not fail the run."""
    for message in sorted(session.config.stash[_IGNORED]):
        warning = pytest.PytestConfigWarning(message)
        try:
            session.config.issue_config_time_warning(warning, stacklevel=2)
        except pytest.PytestConfigWarning:
            session.config.hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": warnings.WarningMessage(warning, type(warning), __file__, 0),
                    "when": "config",
                    "nodeid": "",
                    "location": None,
                }
            )


@pytest.fixture(autouse=True)
def _pyguard_fresh_state(request: pytest.FixtureRequest) -> None:
    if request.node.get_closest_marker("pyguard_keep_state") is None:
        request.config.stash[_SANDBOX].refresh()
    # Before the test's other fixtures, whose requests would seem to have been long ago.
    if "pyguard_clock" in request.fixturenames or request.node.get_closest_marker("pyguard_clock"):
        request.getfixturevalue("pyguard_clock")


@pytest.fixture
def pyguard_clock(request: pytest.FixtureRequest) -> Generator[FakeClock, None, None]:
    """A ``FakeClock`` that guards follow during this test, even those that were made at import.

        def test_limit_refills(client, pyguard_clock):
            pyguard_clock.advance("1m")

    Its date is 1 January 2024, or that of ``@pytest.mark.pyguard_clock(start=datetime(...))``.
    """
    if request.node.get_closest_marker("pyguard_keep_state") is not None:
        pytest.fail(
            "pyguard_clock cannot be used under pyguard_keep_state: "
            "state does not carry over from one clock to another",
            pytrace=False,
        )
    marker = request.node.get_closest_marker("pyguard_clock") or pytest.mark.pyguard_clock.mark
    with lent_clock(request.config.stash[_SANDBOX], *marker.args, **marker.kwargs) as clock:
        yield clock
