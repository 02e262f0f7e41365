cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ..base.deadlines cimport DeadlineHold
from ..breaker.outcomes cimport CallEvent
from ..ratelimit.charges cimport Charge
from .applied cimport AppliedRule
from ..http.headers cimport Style
from ..ratelimit.store cimport Store
from .priority cimport Turn
from ..http.request cimport Request
from ..overload.shedding cimport InFlight
from .rule cimport CompiledRule


cdef enum:
    INLINE_CHARGES = 4


@cython.final
@cython.freelist(8)
cdef class Permit:
    cdef Store store
    cdef Style style
    cdef readonly Request request
    cdef readonly object refusal
    cdef readonly bint waiting
    cdef readonly bint may_wait
    cdef readonly bint has_own_queue  # it waits or may wait for tokens or slots, or is under "auto"
    cdef readonly bint needs_finish  # whether `finish` must be called
    cdef readonly bint has_breaker
    cdef bint served, finished, is_for_view, view_was_refused
    cdef bint is_late  # its deadline was due when that was ended
    cdef InFlight in_flight  # None unless the guard sheds by queue age
    cdef DeadlineHold deadline  # dropping it ends the deadline
    cdef AppliedRule applied_rules
    cdef PyObject* last_applied  # borrowed
    cdef Charge* charges
    cdef size_t size, room
    cdef Charge inline_charges[INLINE_CHARGES]
    cdef bytearray spilled_charges  # holds `charges` once they outgrow the inline array
    cdef AppliedRule blocker  # the last rule that had no free slot
    cdef Turn turn

    cdef void use_priority(self, uint64_t max_wait) noexcept
    cdef int make_room(self, size_t more) except -1
    cdef int append(self, AppliedRule applied) except -1
    cdef int merge(self, Permit other) except -1
    cdef int merge_view_permits(self) except -1
    cdef void mark_refused_by_view(self) noexcept
    cdef int add_rule(
        self, CompiledRule rule, tuple rates, uint64_t key, double cost, bint is_extra
    ) except -1
    cdef int add_ban(self, uint64_t key) except -1
    cdef int enter(self) except -1
    cdef bint take_scaled(self) except -1
    cdef int undo(self) except -1
    cdef bint take_slots(self) except -1
    cdef int admit(self) except -1
    cdef int refuse(self, AppliedRule applied, object refusal) except -1
    cdef int refuse_for_tokens(self, int result) except -1
    cdef int add_headers_to(self, list headers, bint binary) except -1
    cdef int free_worker(self) except -1
    cpdef end_deadline(self)
    cpdef uploaded(self)
    cpdef answered(self, int status)
    cpdef abandoned(self)
    cdef int tell_breakers(self, CallEvent event) except -1
    cpdef finish(self, int status, object error, bint complete)


cpdef bint is_event_stream(list headers) except -1
