"""What the key table keeps, and what it drops when it is full."""

import tracemalloc

import pytest


def evictions(guard):
    return guard.stats()["keys"]["evictions"]


def flood(limiter, keys=10_000, cost=1, wave=0):
    assert all(limiter.allow(f"one-off {wave} {number}", cost) for number in range(keys))


@pytest.mark.parametrize("max_keys", [1, 10, 1000, 50_000])
def test_table_holds_max_keys(make_guard, max_keys):
    guard = make_guard(max_keys=max_keys)
    limiter = guard.limiter("l", "1/day")
    flood(limiter, max_keys)
    assert not any(limiter.allow(f"one-off 0 {number}") for number in range(max_keys))
    assert evictions(guard) == 0


def test_flood_neither_frees_a_heavy_user_nor_locks_out_newcomers(make_guard):
    guard = make_guard(max_keys=1000)
    limiter = guard.limiter("l", "10/hour")
    assert limiter.allow("heavy", 10)
    flood(limiter)
    assert not limiter.allow("heavy")
    assert 8000 <= evictions(guard) <= 9000


def test_refused_key_outlasts_a_flood_of_keys_that_have_used_more(make_guard, clock):
    limiter = make_guard().limiter("l", "1/hour")
    assert limiter.allow("noisy")
    clock.advance("30 minutes")
    for wave in range(5):
        assert not limiter.allow("noisy")
        clock.advance(60)
        flood(limiter, 3000, wave=wave)
    assert not limiter.allow("noisy")


def test_refusal_spares_a_key_only_for_a_while(make_guard, clock):
    limiter = make_guard().limiter("l", "1/hour")
    assert [limiter.allow("gone"), limiter.allow("gone")] == [True, False]
    clock.advance("10 minutes")
    flood(limiter)
    assert limiter.allow("gone")


def test_newcomer_is_limited_in_a_table_full_of_refused_keys(make_guard):
    limiter = make_guard(max_keys=10).limiter("l", "1/day")
    for key in range(1000):
        assert [limiter.allow(key), limiter.allow(key)] == [True, False]


def test_share_used_decides_what_is_dropped_not_time_or_tokens(make_guard):
    guard = make_guard()
    brief, long = guard.limiter("brief", "2/second"), guard.limiter("long", "1000/month")
    assert brief.allow("half used")
    flood(long, cost=400)
    assert brief.peek("half used").remaining == 1


def test_refilled_entries_are_reused_before_any_is_evicted(make_guard, clock):
    guard = make_guard()
    brief, long = guard.limiter("brief", "1/second"), guard.limiter("long", "1000/month")
    assert long.allow("light")
    for wave in range(20):
        flood(brief, 500, wave=wave)
        clock.advance(1)
    assert (long.peek("light").remaining, evictions(guard)) == (999, 0)


def test_debt_of_under_a_nanosecond_keeps_its_entry(make_guard):
    limiter = make_guard().limiter("l", "2,000,000,000/second", burst=1)
    flood(limiter, 1000)
    assert not any(limiter.allow(f"one-off 0 {number}") for number in range(1000))


def test_calls_that_take_nothing_take_no_room(make_guard):
    guard = make_guard(max_keys=1)
    limiter = guard.limiter("l", "1000/day")
    assert limiter.allow("light")
    for key in range(1000):
        limiter.peek(key)
        limiter.refund(key)
        limiter.reset(key)
        limiter.allow(key, 0)
        limiter.allow(key, 1001)
    assert (limiter.peek("light").remaining, evictions(guard)) == (999, 0)


def test_keys_are_not_kept(make_guard, state_dir):
    limiter = make_guard(state_dir=state_dir).limiter("l", "1/day")
    size = sum(path.stat().st_size for path in state_dir.rglob("*") if path.is_file())
    tracemalloc.start()
    try:
        for number in range(5000):
            assert limiter.check((f"secret {number}" * 100, number))
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    contents = b"".join(path.read_bytes() for path in state_dir.rglob("*") if path.is_file())
    assert kept < 20_000
    assert len(contents) == size > 0
    assert b"secret" not in contents
