"""A table in host memory of the calls in flight, so that every worker can see them.

A call that hangs, or whose worker is killed, cannot report itself, so any worker may find it.
Whoever clears its cell records its result, which therefore counts once.

A cell is  record:11 open-ended:1 epoch:32 worker id:20 | time.  The time is the call's deadline.
An *open-ended* call has none, and the time is its start, with the lowest bit set if it may run
for any length of time.
"""

from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, load_relaxed, store, swap_pair
from ..base.clock cimport SECOND
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport TIMER_CELLS
from ..base.siphash cimport rehash


cdef extern from *:
    const uint64_t OPEN_ENDED "(1ULL << 32)"  # in a label


cdef struct Timer:
    Pair* cell  # NULL if no cell was free: the call is then judged only when it ends
    Pair value


cdef inline uint64_t timer_label(size_t record, uint64_t epoch) noexcept nogil:
    return <uint64_t>record << 33 | epoch


cdef inline void start_timer(
    Host host, Timer* timer, uint64_t label, uint64_t time, uint64_t number
) noexcept:
    """Take a cell for a call. `number` tells calls apart. Open-ended calls use only odd cells."""
    cdef bint is_open_ended = label & OPEN_ENDED != 0
    cdef Pair free
    cdef size_t i, place
    timer.value.head = label << 20 | own_worker_id(host)
    timer.value.tail = time
    for i in range(16 if is_open_ended else 256):
        # The first choice is always the same, so it stays in this worker's cache.
        place = rehash(timer.value.head + i, number << 8 if i else 0) % TIMER_CELLS
        timer.cell = &host.memory.timers[place | is_open_ended]
        free.head = 0
        free.tail = timer.cell.tail
        if timer.cell.head == 0 and swap_pair(timer.cell, free, timer.value.head, time):
            return
    timer.cell = NULL


cdef inline bint stop_timer(Timer* timer, uint64_t now) noexcept nogil:
    """Free the call's cell. Return False if another worker has already counted it as failed."""
    cdef Pair* cell = timer.cell
    timer.cell = NULL
    if cell == NULL:
        return True
    # No other worker would clear so young a cell, so a plain store does. It is far cheaper.
    if (timer.value.head >> 20 & OPEN_ENDED and now < timer.value.tail + SECOND
            and load_relaxed(&cell.head) == timer.value.head):
        store(&cell.head, 0)
        return True
    return swap_pair(cell, timer.value, 0, 0)
