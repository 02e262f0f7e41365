from pyguard import ConfigError
from pyguard._control import reconciler
from pyguard._control.entries import encode
from tests.control.fleet.hosts import connected, rule_names
from tests.state.test_shortages import no_room
from tests.support.waiting import wait_until


def test_changes_that_arrive_with_no_room_apply_once_there_is_some(fleet, logged):
    guard = fleet.host()
    with no_room():
        fleet.write("rules", encode({"rules": [{"name": "late", "rate": "1/hour"}]}))
        wait_until(lambda: logged("cannot be stored in the state file"))
        assert (rule_names(guard), connected(guard)) == ([], True)
    wait_until(lambda: rule_names(guard) == ["late"])
    assert len(logged("cannot be stored in the state file")) == 1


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
    assert not logged("is unavailable")
