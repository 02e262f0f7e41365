from pyguard._control.zookeeper import nodes
from tests.control.zookeeper.fleet import connected, rule_names
from tests.state.test_shortages import no_room
from tests.support.waiting import wait_until


def test_changes_that_arrive_with_no_room_apply_once_there_is_some(fleet, logged):
    guard = fleet.host()
    with no_room():
        fleet.write("rules", nodes.encode({"rules": [{"name": "late", "rate": "1/hour"}]}))
        wait_until(lambda: logged("cannot be stored in the state file"))
        assert (rule_names(guard), connected(guard)) == ([], True)
    wait_until(lambda: rule_names(guard) == ["late"])
    assert len(logged("cannot be stored in the state file")) == 1
