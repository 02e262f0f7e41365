from libc.stdint cimport uint64_t

from .atomics cimport Pair
from .host cimport Attachment, Host
from .records cimport Record
from .slots cimport Slot
from .timers cimport Timer
from .voting cimport Fleet
from .window cimport Threshold


cdef enum Outcome:
    SUCCESS
    FAILURE
    NEITHER

cdef enum Verdict:
    ADMITTED
    IS_OPEN
    IS_FULL


cdef struct Call:
    uint64_t ticket  # of the process that is making the call; 0 when it is over
    uint64_t epoch
    uint64_t deadline  # 0 for none
    Timer timer
    Slot slot
    Slot probe


cdef class Machine:
    cdef readonly Record _record
    cdef Attachment attachment
    cdef Host host
    cdef Threshold threshold
    cdef uint64_t recovery, probes, successes, slow, concurrency, quorum
    cdef uint64_t forced, forced_until, orders
    cdef tuple ignored
    cdef readonly object _fallback

    cdef Fleet fleet(self) noexcept
    cdef bint move(self, Pair seen, uint64_t flags, uint64_t now) except -1
    cdef int apply(self, uint64_t epoch, bint failed, uint64_t now) except -1
    cdef int fail_overdue(self, uint64_t epoch, uint64_t now) except -1
    cdef Pair refresh(self) except *
    cdef bint is_open(self) except -1
    cdef int admit(self, Call* call) except -1
    cdef int finish(self, Call* call, Outcome outcome) except -1
    cdef Outcome judge(self, object error) except? NEITHER
    cdef object refusal(self, int verdict)
