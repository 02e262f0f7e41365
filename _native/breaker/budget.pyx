"""The retry budget: how many retries a host may still send to one upstream.

Five calls earn one retry, which expires at the end of the next window. A reserve of three serves
low traffic. It is refilled at most once a window, and only by a success: so however slowly the
calls come, an upstream that fails them all gets at most 1.2 times as many, plus three.

The state is one pair:  window:61 due:1 reserve spent:2 | credit of this window:32, of the last:32
`due` is set while a success may refill the reserve.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ..base.atomics cimport Pair, load_pair, swap_pair
from ..base.clock cimport SECOND, read_clock
from ..shm.records cimport Record, index_of


cdef enum:
    PRICE = 5
    RESERVE = 3
    WINDOW_SECONDS = 10

cdef enum Event:
    CALL
    SUCCESS
    RETRY


cdef bint _apply(Pair* state, Event event, uint64_t window) noexcept nogil:
    """Update the state for an event. Return False for a retry that the budget cannot cover."""
    cdef uint64_t spent = state.head & 3, fresh = state.tail >> 32, old = <uint32_t>state.tail
    cdef bint is_due = state.head >> 2 & 1
    if state.head >> 3 != window:
        old = fresh if (state.head >> 3) + 1 == window else 0
        fresh = 0
        is_due = True
    if event == CALL:
        fresh += 1
    elif event == SUCCESS:
        if is_due:
            spent = 0
    elif old >= PRICE:
        old -= PRICE
    elif old + fresh >= PRICE:
        fresh -= PRICE - old
        old = 0
    elif spent < RESERVE:
        spent += 1
        is_due = False
    else:
        return False
    state.head = window << 3 | <uint64_t>is_due << 2 | spent
    state.tail = fresh << 32 | old
    return True


@cython.final
cdef class Budget:
    cdef Record record

    def __init__(self, Record record not None):
        self.record = record

    cdef bint note(self, Event event) noexcept:
        cdef Pair* cell = &self.record.host.memory.circuits[index_of(self.record)].budget
        cdef Pair seen, state
        cdef uint64_t now
        while True:
            seen = state = load_pair(cell)
            now = read_clock(self.record.attachment.clock)  # after the load, so it never goes back
            if not _apply(&state, event, now // (WINDOW_SECONDS * SECOND)):
                return False
            if swap_pair(cell, seen, state.head, state.tail):
                return True

    def note_call(self):
        self.note(CALL)

    def note_success(self):
        self.note(SUCCESS)

    def take_retry(self):
        return self.note(RETRY)
