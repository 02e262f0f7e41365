"""The rule for lost data, on a store that is a dict."""

import random

import pytest

from pyguard._control import merge
from pyguard._control.merge import Loss, Record, View
from pyguard._control.store import Write
from pyguard._native.shm.records import MAX_NAMES
from pyguard._state.live_config import ConfigEntry

NOW, WEEK = 1_800_000_000, 7 * 86_400
MS = NOW * 1000
SUBJECTS = ["rules", "overrides/a", "overrides/b"]
OPEN = {"state": "open", "until": None}


class Store:
    def __init__(self):
        self.root, self.records, self.clock, self.writes = None, {}, MS, 0

    def write(self, write):
        self.root = self.root or self.clock
        version = write.version if write.is_exact else max(self.clock, write.version)
        self.records[write.subject] = Record(version, write.content)
        self.writes += 1
        return version

    def sync(self, config):
        for _ in range(3):
            root = self.root
            plan = merge.merge(config, View(root, self.records, self.clock / 1000, 0, True, {}))
            config = plan.config
            if not plan.writes:
                return config
            for write in plan.writes:
                version, entry = self.write(write), config.get(write.subject)
                if entry.unsent_since:
                    config[write.subject] = merge.as_sent(entry, version, root)
        raise AssertionError("it never settles")

    def in_force(self):
        return in_force(self.records)


def in_force(entries):
    return {subject: its.content for subject, its in entries.items() if its.content is not None}


def history(seed):
    """Random changes, syncs, deletions, losses and backups, on four hosts."""
    chance, store, hosts, backups = random.Random(seed), Store(), [{} for _ in range(4)], []
    for step in range(60):
        store.clock += chance.choice([1, 5, 20_000])
        host, subject, draw = chance.randrange(4), chance.choice(SUBJECTS), chance.random()
        if draw < 0.3:
            content, old = chance.choice([None, {"step": step}]), hosts[host].get(subject)
            hosts[host][subject] = ConfigEntry(
                content, unsent_since=store.clock / 1000, given=old and old.given
            )
        elif draw < 0.35:
            store.records.pop(subject, None)
        elif draw < 0.4:
            store.root, store.records = None, {}
        elif draw < 0.45:
            backups.append((store.root, dict(store.records)))
        elif draw < 0.48 and backups:
            store.root, store.records = backups.pop()
        else:
            hosts[host] = store.sync(hosts[host])
            assert in_force(hosts[host]) == store.in_force()
    return chance, store, hosts


SEEDS = range(300)


def test_hosts_agree_with_the_store_after_any_history():
    for seed in SEEDS:
        _, store, hosts = history(seed)
        hosts = [store.sync(config) for config in hosts]
        writes = store.writes
        assert [in_force(store.sync(config)) for config in hosts] == [store.in_force()] * 4, seed
        assert store.writes == writes, seed


def test_latest_version_wins_after_a_loss_in_any_order_of_hosts():
    for seed in SEEDS:
        chance, store, hosts = history(seed)
        hosts = [{s: its for s, its in config.items() if not its.unsent_since} for config in hosts]
        store.root, store.records, store.clock = None, {}, store.clock + 1
        chance.shuffle(hosts)
        for config in hosts:
            store.sync(config)
        for subject in SUBJECTS:
            known = [config[subject] for config in hosts if subject in config]
            latest = max((entry.given for entry in known), default=None)
            winners = [entry.content for entry in known if entry.given == latest] or [None]
            assert store.in_force().get(subject) in winners, seed


def test_store_wins_while_its_root_is_not_new():
    for seed in SEEDS:
        chance, store, hosts = history(seed)
        store.root = store.root or store.clock
        hosts = [store.sync(config) for config in hosts]
        store.root -= chance.choice([0, 1000])  # a backup from before a loss
        store.records = {chance.choice(SUBJECTS): Record(MS - 5, {"backup": True})}
        records = dict(store.records)
        assert [in_force(store.sync(config)) for config in hosts] == [in_force(records)] * 4, seed
        assert store.records == records, seed


def plan(entry, record=None, *, root=MS, may_write_back=True, attempts=()):
    records = {"rules": record} if record else {}
    view = View(root, records, NOW, 100, may_write_back, {"rules": attempts})
    return merge.merge({"rules": entry} if entry else {}, view)


def test_host_that_was_away_writes_nothing():
    found = plan(ConfigEntry(OPEN, given=NOW - 9, tree=5), may_write_back=False)
    assert found == ({}, [], [], {"rules": Loss.NOT_WRITTEN_BACK})


def test_entry_that_has_ended_is_written_back_as_a_withdrawal():
    found = plan(ConfigEntry(OPEN, expires=99, given=NOW - 9, tree=5))
    assert found.writes == [Write("rules", None, MS - 9000, is_exact=True)]


@pytest.mark.parametrize(("age", "is_kept"), [(WEEK - 1, True), (WEEK + 1, False)])
def test_withdrawal_is_kept_and_written_back_for_a_week(age, is_kept):
    found = plan(None, Record(MS - age * 1000, None))
    assert (bool(found.config), not found.to_forget) == (is_kept, is_kept)
    assert bool(plan(ConfigEntry(None, given=NOW - age, tree=5)).writes) == is_kept


def test_late_change_is_not_superseded_by_what_it_replaced_though_the_hosts_clock_is_behind():
    entry = ConfigEntry(None, unsent_since=NOW - 60, given=NOW)
    assert plan(entry, Record(MS, OPEN)).writes == [Write("rules", None, MS + 1, is_exact=True)]
    assert plan(entry, Record(MS + 1, OPEN)).losses == {"rules": Loss.SUPERSEDED}


def test_write_that_landed_unseen_is_not_repeated():
    found = plan(ConfigEntry(OPEN, unsent_since=NOW), Record(MS, OPEN), attempts=[OPEN])
    assert (found.config, found.writes) == ({"rules": ConfigEntry(OPEN, given=NOW, tree=MS)}, [])


def test_local_entry_is_never_written_and_holds_until_a_later_one():
    entry = merge.as_local(ConfigEntry(OPEN), MS)
    assert plan(entry, root=None)[:2] == plan(entry, Record(MS, None))[:2] == ({"rules": entry}, [])
    assert in_force(plan(entry, Record(MS + 1, None)).config) == {}


def test_host_remembers_only_the_latest_withdrawals():
    records = {f"overrides/{n}": Record(MS + n, None) for n in range(MAX_NAMES + 1)}
    config = merge.merge({}, View(MS, records, NOW, 0, True, {})).config
    assert records.keys() - config.keys() == {"overrides/0"}
