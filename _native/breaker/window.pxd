"""A closed breaker's sliding window of results, and the rule for opening on them.

Four views are kept, with times in milliseconds:

- `slices`: calls and failures in each tenth of the window.  start:48 epoch:16 | calls:32 failed:32
- `run`: the calls so far and the failures in a row.  epoch:16 calls:24 streak:24 | streak's start
- `recent`: the last calls, for low traffic.  second:31 failed:1
- `minutes`: slices of a minute each, in place of `recent` if that is too short for `min_calls`
"""

from libc.stdint cimport uint32_t, uint64_t

from ..base.atomics cimport Pair, add, load_relaxed, load_pair, store, swap_pair
from ..shm.layout cimport RECENT, SLICES, History


cdef enum:
    HISTORY_MS = 600000
    MINUTE_MS = 60000
    STREAK_MS = 1000
    EPOCH_MASK = 0xFFFF
    RUN_MASK = 0xFFFFFF


cdef struct Threshold:
    double failure_rate
    uint64_t min_calls
    uint64_t slice_ms
    uint64_t consecutive  # unless it is 0, this many failures in a row open it, and nothing else


cdef struct Minutes:
    Pair* slices
    uint64_t salt  # mixed into epochs, since the slices are not cleared when a record is reused


cdef struct Judged:  # the results by which `should_open` decided
    uint64_t failures, calls


cdef inline bint _fail_too_often(
    const Threshold* threshold, uint64_t failures, uint64_t calls, Judged* judged
) noexcept nogil:
    judged.failures, judged.calls = failures, calls
    return <double>failures / calls > threshold.failure_rate


cdef inline void _add_to_slice(
    Pair* slices, uint64_t slice_ms, uint64_t epoch, bint failed, uint64_t now
) noexcept nogil:
    cdef uint64_t number = now // slice_ms
    cdef uint64_t head = number * slice_ms << 16 | epoch
    cdef uint64_t result = 1ULL << 32 | failed
    cdef Pair* cell = &slices[number % SLICES]
    cdef Pair seen
    while load_relaxed(&cell.head) != head:
        seen = load_pair(cell)
        if seen.head != head and swap_pair(cell, seen, head, result):
            return
    add(&cell.tail, result)


cdef inline Pair _add_to_run(
    History* history, const Threshold* threshold, uint64_t epoch, bint failed, uint64_t now
) noexcept nogil:
    cdef Pair seen, run
    cdef uint64_t calls, streak
    while True:
        seen = load_pair(&history.run)
        calls = streak = 0
        if seen.head >> 48 == epoch:
            calls = seen.head >> 24 & RUN_MASK
            if threshold.consecutive or now <= history.last_failure + HISTORY_MS:
                streak = seen.head & RUN_MASK
        run.tail = seen.tail if streak else now
        streak = min(streak + 1, <uint64_t>RUN_MASK) if failed else 0
        # The count wraps to where `recent` is still known to be full.
        run.head = epoch << 48 | (calls + 1 if calls < RUN_MASK else RECENT) << 24 | streak
        if swap_pair(&history.run, seen, run.head, run.tail):
            history.recent[calls % RECENT] = <uint32_t>(now // 1000) << 1 | failed
            return run


cdef inline bint _recent_calls_fail(
    History* history, const Threshold* threshold, uint64_t calls, uint64_t now, Judged* judged
) noexcept nogil:
    cdef uint64_t failures = 0, back
    cdef uint32_t result, age
    if threshold.min_calls > calls:
        return False
    for back in range(threshold.min_calls):
        result = history.recent[(calls - 1 - back) % RECENT]
        # One second ahead, for a worker that read the clock after this one.
        age = (<uint32_t>(now // 1000 + 1) - (result >> 1)) & 0x7FFFFFFF
        if age > HISTORY_MS // 1000 + 1:
            return False
        failures += result & 1
    return _fail_too_often(threshold, failures, threshold.min_calls, judged)


cdef inline bint _recent_minutes_fail(
    Pair* slices, const Threshold* threshold, uint64_t epoch, uint64_t now, Judged* judged
) noexcept nogil:
    """Judge the fewest whole minutes that hold `min_calls`."""
    cdef uint64_t calls = 0, failures = 0, back, number
    cdef Pair seen
    for back in range(SLICES):
        number = now // MINUTE_MS - back
        seen = load_pair(&slices[number % SLICES])
        if seen.head == number * MINUTE_MS << 16 | epoch:
            calls += seen.tail >> 32
            failures += <uint32_t>seen.tail
        if calls >= threshold.min_calls:
            return _fail_too_often(threshold, failures, calls, judged)
    return False


cdef inline bint has_succeeded_since(
    History* history, const Threshold* threshold, uint64_t epoch, uint64_t then
) noexcept nogil:
    cdef Pair seen
    cdef size_t i
    for i in range(SLICES):
        seen = load_pair(&history.slices[i])
        if (seen.head & EPOCH_MASK == epoch & EPOCH_MASK and seen.tail >> 32 > <uint32_t>seen.tail
                and (seen.head >> 16) + threshold.slice_ms > then):
            return True
    return False


cdef inline bint should_open(
    History* history, Minutes minutes, const Threshold* threshold, uint64_t epoch, bint failed,
    bint alert, uint64_t now, Judged* judged
) noexcept nogil:
    """Record a result, and return whether the breaker should open.

    `alert` means that another host has voted, which halves the failures in a row that open it.
    """
    cdef uint64_t calls = 0, failures = 0, window = threshold.slice_ms * SLICES, start
    cdef uint64_t salted = (epoch ^ minutes.salt) & EPOCH_MASK
    cdef Pair run, seen
    cdef size_t i
    epoch &= EPOCH_MASK
    _add_to_slice(history.slices, threshold.slice_ms, epoch, failed, now)
    if threshold.min_calls > RECENT:
        _add_to_slice(minutes.slices, MINUTE_MS, salted, failed, now)
    run = _add_to_run(history, threshold, epoch, failed, now)
    if failed:
        store(&history.last_failure, now)
    elif now > history.last_failure + max(window, <uint64_t>HISTORY_MS):
        return False
    judged.failures = judged.calls = run.head & RUN_MASK
    if threshold.consecutive:
        return run.head & RUN_MASK >= threshold.consecutive
    if alert and 2 * (run.head & RUN_MASK) >= threshold.min_calls:
        return True
    if run.head & RUN_MASK >= threshold.min_calls and now >= run.tail + STREAK_MS:
        return True
    for i in range(SLICES):
        seen = load_pair(&history.slices[i])
        start = seen.head >> 16
        if seen.head & EPOCH_MASK == epoch and now < start + window and start < now + window:
            calls += seen.tail >> 32
            failures += <uint32_t>seen.tail
    if calls >= threshold.min_calls:
        return _fail_too_often(threshold, failures, calls, judged)
    if threshold.min_calls > RECENT:
        return _recent_minutes_fail(minutes.slices, threshold, salted, now, judged)
    return _recent_calls_fail(history, threshold, run.head >> 24 & RUN_MASK, now, judged)
