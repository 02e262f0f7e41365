"""Blocks spread through the fleet's store, each range with its own version."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyguard import ConfigError, Guard
from pyguard._control import block_sync, blocks, publisher
from pyguard._control.block_pages import PAGE_SUBJECTS, page_with
from pyguard._control.entries import BLOCKS, KINDS, encode
from pyguard._control.merge import Record
from pyguard._control.store import Write
from pyguard._state.blocks import page_of
from pyguard.config.ranges import parse_range
from tests.control.fleet.test_recovery import DAY, come_back, leave
from tests.control.test_blocks import BAD, GOOD, addresses, blocked, is_blocked
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until

PAGE = PAGE_SUBJECTS[page_of(parse_range(BAD))]
NEIGHBOURS = [it for it in addresses(2000) if PAGE_SUBJECTS[page_of(parse_range(it))] == PAGE]

# Its loop stops waiting after the first call, and its end waits for as long as it takes.
HASTY = f"""
import gc
from pyguard._control import blocks, publisher
blocks._LOOP_WAITS, blocks._LOOP_GAP, publisher._TIMEOUT_SECONDS = 1e-9, {TIMEOUT}, {TIMEOUT}
"""


@pytest.fixture(autouse=True)
def _wait_as_long_as_it_takes(monkeypatch):
    monkeypatch.setattr(publisher, "_TIMEOUT_SECONDS", TIMEOUT)


def all_come_to(expected, *guards):
    ranges = {f"{each}/32" for each in expected}
    wait_until(lambda: all(set(blocked(guard)) == ranges for guard in guards))


def stored(fleet):
    return json.loads(fleet.read(PAGE))["ranges"]


def test_block_and_unblock_reach_every_host(fleet, clock):
    here, there = fleet.of(2)
    assert here.block(BAD)
    assert f"{BAD}/32" in stored(fleet)
    assert there.block(GOOD, "1h")
    all_come_to([BAD, GOOD], here, there, fleet.host())
    assert there.unblock(BAD)
    all_come_to([GOOD], here, there, fleet.host())
    clock.advance(3600)
    assert not any(is_blocked(guard, GOOD) for guard in (here, there))


def test_hosts_that_block_in_one_page_at_once_lose_nothing(fleet):
    guards = fleet.of(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda at: [*map(guards[at].block, NEIGHBOURS[at:18:3])], range(3)))
    all_come_to(NEIGHBOURS[:18], *guards)


def test_ten_thousand_reach_a_new_host_and_one_change_merges_one_page(fleet, monkeypatch):
    here, read_page, pages = fleet.host(), block_sync.read_page, set()
    assert here.block(addresses(9_999))
    there = fleet.host()
    assert there.stats()["blocks"]["ranges"] == 9_999
    fleet.settle(here, there)
    monkeypatch.setattr(
        block_sync, "read_page", lambda page, *rest: pages.add(page) or read_page(page, *rest)
    )
    assert here.block(BAD)
    wait_until(lambda: is_blocked(there, BAD))
    assert [PAGE_SUBJECTS[page] for page in pages] == [PAGE]


def test_loop_stops_waiting_for_each_block_and_close_waits_for_all(fleet, monkeypatch):
    monkeypatch.setattr(blocks, "_LOOP_GAP", TIMEOUT)
    monkeypatch.setattr(blocks, "_LOOP_WAITS", 1e-9)
    guard = fleet.host()
    guard.block(GOOD)
    guard._parts.blocks._waited_at = time.monotonic() + TIMEOUT
    with monkeypatch.context() as patch:
        patch.setattr(guard._parts.publisher, "wait_until_sent", None)
        assert all([*map(guard.block, addresses(300))])
    guard.close()
    assert fleet.host().stats()["blocks"]["ranges"] == 301


def test_loop_reports_no_success_while_a_connected_store_takes_no_block(fleet, monkeypatch):
    monkeypatch.setattr(blocks, "_LOOP_GAP", TIMEOUT)
    monkeypatch.setattr(blocks, "_LOOP_WAITS", 1e-9)
    guard = fleet.host()
    with monkeypatch.context() as patch:
        patch.setattr(block_sync.BlockSync, "_write", lambda *_: set(PAGE_SUBJECTS))
        patch.setattr(publisher, "_TIMEOUT_SECONDS", 0)
        assert not guard.block(GOOD)
        guard._parts.blocks._waited_at = time.monotonic() + TIMEOUT
        assert not any([*map(guard.block, addresses(3))])


def test_script_that_drops_its_guard_and_ends_after_a_loop_has_sent_every_block(fleet):
    script = fleet.worker(prelude=HASTY)
    script.run(f"guard.block({GOOD!r}); guard._parts.blocks._waited_at += {TIMEOUT}")
    script.run(f"for each in {addresses(299)!r}: guard.block(each)\ndel guard; gc.collect()")
    script.exit()
    assert fleet.host().stats()["blocks"]["ranges"] == 300


def test_block_in_an_outage_holds_on_its_host_and_is_sent_later(fleet, proxy, logged):
    here, there = fleet.host(hosts=proxy.hosts), fleet.host()
    proxy.cut()
    wait_until(lambda: here._parts.publisher.control.unavailable)
    assert (here.block(BAD), is_blocked(here, BAD)) == (False, True)
    assert logged("applies on this host only")
    assert there.block(NEIGHBOURS[0])
    proxy.restore()
    all_come_to([BAD, NEIGHBOURS[0]], here, there)


@pytest.mark.parametrize("order", [("stale", "fresh"), ("fresh", "stale")])
def test_latest_version_of_each_range_wins_after_a_loss(fleet, order):
    lifted, kept, late = NEIGHBOURS[:3]
    stale = fleet.host(name="stale")
    assert stale.block([lifted, kept])
    leave(fleet, stale)
    fresh = fleet.host(name="fresh")
    assert fresh.unblock(lifted)
    assert fresh.block(late)
    leave(fleet, fresh)
    fleet.lose_tree()
    guards = [come_back(fleet, name) for name in order]
    all_come_to([kept, late], *guards, fleet.host())


def test_host_that_was_away_for_a_day_writes_nothing_back(fleet, clock, logged):
    guard = fleet.host(name="away")
    assert guard.block(addresses(200))
    leave(fleet, guard)
    fleet.lose_tree()
    clock.advance(DAY + 1)
    all_come_to([], come_back(fleet, "away"), fleet.host())
    assert len(logged("some blocks are no longer in force")) == 1


def test_ended_block_that_a_full_page_has_no_room_for_is_not_written_back(
    fleet, clock, monkeypatch
):
    monkeypatch.setitem(KINDS, BLOCKS, KINDS[BLOCKS]._replace(withdrawals=2))
    guard = fleet.host(name="away")
    assert guard.block(BAD, "1h")
    leave(fleet, guard)
    fleet.lose_tree()
    assert fleet.host().unblock(NEIGHBOURS[:2])
    version = fleet.version(PAGE)
    clock.advance(3600)
    come_back(fleet, "away")
    assert fleet.version(PAGE) == version


def test_page_that_is_deleted_by_hand_lifts_its_blocks(fleet):
    guard = fleet.host()
    assert guard.block([BAD, GOOD])
    fleet.settle(guard)
    fleet.delete(PAGE)
    all_come_to([GOOD], guard)


@pytest.mark.parametrize(
    "junk",
    [
        b"junk",
        encode({"ranges": []}),
        encode({"ranges": {BAD: [1]}}),
        encode({"ranges": {BAD: [10**30, None]}}),
        encode({"ranges": {}, "latest": [[]]}),
        encode({"ranges": {"0.0.0.0/0": [1, None]}}),
        encode({"ranges": {GOOD: [1, None]}}),
    ],
)
def test_junk_page_is_ignored_and_the_next_change_restores_it(fleet, logged, junk):
    guard = fleet.host()
    assert guard.block(BAD)
    fleet.write(PAGE, junk)
    wait_until(lambda: logged("is ignored"))
    fleet.settle(guard)
    assert (blocked(guard), len(logged("is ignored"))) == ([f"{BAD}/32"], 1)
    assert guard.block(NEIGHBOURS[0])
    all_come_to([BAD, NEIGHBOURS[0]], guard, fleet.host())


def test_block_from_before_the_store_stays_on_its_host_only_with_redis(fleet, clock, logged):
    alone = {name: fleet.options("host")[name] for name in ("state_dir", "max_keys")}
    with Guard("test", clock=clock, **alone) as guard:
        guard.block(addresses(100))
    here, there = fleet.host(name="host"), fleet.host()
    assert there.block(BAD)
    assert there.unblock(addresses(1))
    is_kept = fleet.store == "Redis"
    all_come_to([BAD, *addresses(99, 1) * is_kept], here)
    assert (len(blocked(there)), len(logged("on this host only"))) == (1, is_kept)
    here.reset()
    all_come_to([BAD], here)


def test_host_with_no_room_sends_its_blocks_and_catches_up_later(fleet, logged, monkeypatch):
    def no_room(*_):
        raise ConfigError("the state directory is full")

    guard = fleet.host()
    with monkeypatch.context() as patch:
        patch.setattr(block_sync, "update_blocks", no_room)
        fleet.write(PAGE, encode({"ranges": {NEIGHBOURS[0]: [1, None]}}))
        wait_until(lambda: logged("the state directory is full"))
        patch.setattr(publisher, "_TIMEOUT_SECONDS", 0)
        guard.block(BAD)
        wait_until(lambda: f"{BAD}/32" in stored(fleet))
    all_come_to([BAD, NEIGHBOURS[0]], guard)
    assert len(logged("the state directory is full")) == 1


def test_reset_leaves_the_fleets_blocks(fleet):
    guard = fleet.host()
    assert guard.block(BAD)
    guard.reset()
    assert is_blocked(guard, BAD)


def test_page_keeps_every_block_and_only_its_latest_withdrawals():
    now = round(time.time() * 1000)
    records = {f"blocks/w{number}": Record(now + number, None) for number in range(300)}
    records |= {"blocks/kept": Record(1, {"until": None}), "blocks/stale": Record(1, None)}
    page = page_with(records, [Write("blocks/new", None, 1)], time.time())
    assert page["ranges"].keys() == {"kept", "new", *(f"w{number}" for number in range(101, 300))}
    assert page["latest"] == ["new"]
