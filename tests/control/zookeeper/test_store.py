"""A read takes many calls and uses a cache, and other hosts write meanwhile."""

import itertools
import threading
from contextlib import closing, suppress
from functools import partial
from unittest.mock import patch

import pytest

from pyguard._control.store import Write
from pyguard._control.zookeeper.session import ROOT
from pyguard._control.zookeeper.settings import parse_ensemble
from pyguard._control.zookeeper.store import ZooKeeperStore
from tests.support.waiting import wait_until

CONTENTS = {"rules": {"rules": []}, "overrides/engine": {"state": "open"}}
CHANGES = ["set", "set again", "withdraw", "withdraw again"]
STATES = [[], *([each] for each in CHANGES), ["set again", "withdraw"]]


def connected_store(fleet):
    def read():
        with suppress(ConnectionError):
            return store.read()

    store = ZooKeeperStore(parse_ensemble(fleet.hosts + fleet.chroot), "test", 1, lambda: None)
    fleet.enter_context(closing(store))
    wait_until(read)
    return store


def write(store, subject, change, version):
    """With "again", it is written back after a loss, with the version that it had."""
    store.invalidate()
    store.read()
    content = None if "withdraw" in change else CONTENTS[subject]
    assert store.write([Write(subject, content, version, is_exact="again" in change)]).versions
    return store.read().entries[subject]


def read_around(store, step, change):
    """Make a change just before the read's step of that number. ``None`` if it has fewer."""
    session, steps = store.session(), itertools.count()
    cached = session._cached

    def take_step(*args):
        if next(steps) == step:
            change()
        return cached(*args)

    store.invalidate()
    with patch.object(session, "_cached", take_step):
        snapshot = store.read()
    return snapshot if next(steps) > step else None


@pytest.mark.parametrize("subject", CONTENTS)
@pytest.mark.parametrize("earlier", STATES, ids=", ".join)
def test_read_has_an_entry_as_it_was_before_a_write_or_after(fleet, subject, earlier):
    """A restored entry's mark without the entry itself would mean that it is withdrawn."""
    reader, writer = connected_store(fleet), connected_store(fleet)
    for change in CHANGES:
        for step in itertools.count():
            fleet.lose_tree()
            fleet.write("withdrawn")
            fleet.write("restored")
            before = [None, *(write(writer, subject, each, 1000) for each in earlier)][-1]
            snapshot = read_around(reader, step, partial(write, writer, subject, change, 2000))
            if snapshot is None:
                break
            after = writer.read().entries[subject]
            assert snapshot.entries.get(subject) in (before, after), (change, step)
        assert step > 8


def test_read_deletes_no_restored_entry_that_is_withdrawn_meanwhile(fleet):
    """The entry might be set once more by then, and a new node has the old one's version."""
    reader, writer = connected_store(fleet), connected_store(fleet)
    for step in itertools.count():
        fleet.lose_tree()
        write(writer, "rules", "set again", 1000)
        with patch.object(reader.session(), "delete") as delete:
            snapshot = read_around(reader, step, partial(write, writer, "rules", "withdraw", 2000))
        assert delete.mock_calls == []
        if snapshot is None:
            break
    assert step > 8


@pytest.mark.parametrize("earlier", [["set"], ["withdraw", "set"]], ids=", ".join)
def test_withdrawal_spares_an_entry_that_was_withdrawn_and_set_since_the_read(fleet, earlier):
    """The new node has the old one's version, so only the withdrawal's node shows the change."""
    reader, writer, subject = connected_store(fleet), connected_store(fleet), "overrides/engine"
    for step in itertools.count():
        fleet.lose_tree()
        fleet.write("withdrawn")
        old = [write(writer, subject, each, 1000) for each in earlier][-1]
        snapshot = read_around(reader, step, partial(write, writer, subject, "withdraw", 2000))
        if snapshot is None:
            break
        new = write(writer, subject, "set", 3000)
        if snapshot.entries[subject] == old:  # as when an override has ended
            reader.write([Write(subject, None, old.version + 1)])
        writer.invalidate()
        assert writer.read().entries[subject] == new, step
    assert step > 8


def test_entries_are_all_of_one_root_whenever_the_tree_is_lost(fleet):
    """Or a host would take an entry's absence for a deletion, and not write it back."""

    def lose():
        fleet.lose_tree()
        fleet.write("hosts")

    store = connected_store(fleet)
    for step in itertools.count():
        for subject in CONTENTS:
            write(store, subject, "set", 1000)
        before = store.read()
        if (after := read_around(store, step, lose)) is None:
            break
        assert after.entries == (before.entries if after.root == before.root else {})
    assert step > 8


def test_cache_is_no_older_than_a_reply_though_kazoos_callbacks_are_late(fleet):
    store, may_go_on = connected_store(fleet), threading.Event()
    write(store, "rules", "set", 1000)
    before = store.read()
    fleet.callback(may_go_on.set)
    store.session()._client.handler.callback_queue.put(may_go_on.wait)
    fleet.delete("rules")
    store.session().invalidate(ROOT)  # as any write does
    assert (list(before.entries), store.read().entries) == (["rules"], {})
