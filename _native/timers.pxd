"""Deadlines of calls in flight, where every worker can see them.

A hung call cannot report itself, so any worker may find it overdue. Whoever clears its cell
records its result, which therefore counts once.
"""

from libc.stdint cimport uint64_t

from .atomics cimport Pair, swap_pair
from .host cimport Host, own_ticket
from .layout cimport TIMER_CELLS
from .siphash cimport vary


cdef struct Timer:
    Pair* cell  # NULL if it has none: such a call is judged when it ends
    Pair value


cdef inline uint64_t timer_label(size_t record, uint64_t epoch) noexcept nogil:
    return <uint64_t>record << 33 | epoch & 0x1FFFFFFFFULL


cdef inline void start_timer(
    Host host, Timer* timer, uint64_t label, uint64_t deadline
) noexcept:
    cdef Pair free
    cdef size_t i
    timer.value.head = label << 20 | own_ticket(host)
    timer.value.tail = deadline
    for i in range(256):
        timer.cell = &host.memory.timers[vary(timer.value.head + i, deadline) % TIMER_CELLS]
        free.head = 0
        free.tail = timer.cell.tail
        if timer.cell.head == 0 and swap_pair(timer.cell, free, timer.value.head, deadline):
            return
    timer.cell = NULL


cdef inline bint stop_timer(Timer* timer) noexcept nogil:
    """False if another worker has already counted the call as overdue."""
    return timer.cell == NULL or swap_pair(timer.cell, timer.value, 0, 0)
