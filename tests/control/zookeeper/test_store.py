"""The store's cache of nodes, whose watches may be delivered later than replies."""

from contextlib import closing, suppress

from pyguard._control.zookeeper.session import ROOT, Session
from pyguard._control.zookeeper.settings import parse_ensemble
from pyguard._control.zookeeper.store import ZooKeeperStore
from tests.support.waiting import wait_until


def test_lost_entry_is_not_taken_for_one_of_the_new_root(fleet, monkeypatch):
    """A host would then take its absence for a deletion, and not write it back."""

    def read():
        with suppress(Exception):  # it is still connecting
            return store.read()

    monkeypatch.setattr(Session, "_on_change", lambda *_: None)
    fleet.write("rules", b'{"format": 1, "rules": []}')
    ensemble = parse_ensemble(fleet.hosts + fleet.chroot)
    with closing(ZooKeeperStore(ensemble, "test", 1, lambda: None)) as store:
        before = wait_until(read)
        assert list(before.entries) == ["rules"]
        fleet.lose_tree()
        fleet.write("hosts")
        store.session().invalidate(ROOT)  # as any write does
        after = store.read()
    assert (after.root > before.root, after.entries) == (True, {})
