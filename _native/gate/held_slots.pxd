cimport cython
from libc.stdint cimport uint64_t

from ..breaker.state_machine cimport Call
from ..overload.adaptive_limit cimport Flight
from ..shm.host cimport Attachment
from .priority cimport Turn
from .rule cimport CompiledRule
from ..shm.slots cimport Slot


@cython.final
@cython.no_gc
cdef class HeldSlots:
    cdef CompiledRule rule
    cdef Attachment attachment
    cdef Slot slot, key_slot
    cdef Slot marker  # shows the priority of the holder of `slot`
    cdef Call call
    cdef Flight flight
    cdef bint would_refuse  # a slot or the breaker was unavailable
    cdef uint64_t full_resource  # the last one that had no free slot
    cdef uint64_t place  # the request's sort key among this process's waiters for that resource
    cdef bint lacks_key_slot  # that was one of `concurrency_per_key`
    cdef bint outranks  # it has found no slot while a lower priority was using the rule

    cdef bint take(self, uint64_t resource, uint64_t limit, Slot* slot, const Turn* turn) except -1
    cdef bint take_slots(self, uint64_t key, bint is_extra, const Turn* turn) except -1
    cdef bint goes_by_priority(self, uint64_t resource, const Turn* turn) noexcept
    cdef bint waits_by_priority(self) noexcept
    cdef uint64_t longest_wait(self, const Turn* turn, bint by_priority) noexcept
    cdef object enter_breaker(self)
    cdef void begin(self, int rank) noexcept
    cdef object refusal(self)
    cdef int judge(
        self, int status, object error, bint complete, bint is_excused, bint is_late
    ) except -1
    cdef int release(self) except -1


cdef HeldSlots new_held_slots(CompiledRule rule, Attachment attachment)
