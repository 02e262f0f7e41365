import logging

import pytest

from tests.control.zookeeper.fleet import Fleet


@pytest.fixture
def bare_fleet(tmp_path, clock):
    """For a test that brings its own server to ``use``."""
    with Fleet(tmp_path, clock) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_zookeeper, bare_fleet):
    return bare_fleet.use(shared_zookeeper.hosts, shared_zookeeper.client())


@pytest.fixture
def logged(caplog):
    """The messages so far, of any logger and level, that hold some text."""
    caplog.set_level(logging.NOTSET + 1)
    return lambda text="": [message for message in caplog.messages if text in message]
