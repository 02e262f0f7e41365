from pyguard import ConfigError
from pyguard._control.zookeeper import reconciler
from tests.control.zookeeper.fleet import connected
from tests.support.waiting import wait_until


def test_host_with_no_room_says_so_once_and_catches_up_when_there_is(fleet, logged, monkeypatch):
    guard, attempts = fleet.host(), []

    def no_room(*_):
        attempts.append(True)
        raise ConfigError("the state directory is full")

    with monkeypatch.context() as patch:
        patch.setattr(reconciler, "update_live_config", no_room)
        fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
        wait_until(lambda: len(attempts) >= 3)
        assert connected(guard)
    wait_until(lambda: guard.breaker("engine").state == "open")
    assert len(logged("the state directory is full")) == 1
    assert not logged("ZooKeeper is unavailable")
