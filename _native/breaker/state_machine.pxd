from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair
from ..shm.host cimport Attachment, Host
from ..shm.layout cimport Circuit
from ..shm.records cimport Record, index_of
from ..shm.slots cimport Slot
from .timers cimport Timer
from .latency cimport Slowest
from .voting cimport Fleet
from .window cimport Threshold


cdef enum Verdict:
    ADMITTED
    IS_OPEN
    IS_FULL


cdef struct Call:
    uint64_t worker_id  # of the process that is making the call; 0 when it is over
    uint64_t epoch
    uint64_t deadline  # 0 for none
    uint64_t admitted_at
    uint64_t waits_since  # its start, the end of its upload, or the latest part of its answer
    bint is_probe
    bint has_answered
    bint is_abandoned
    bint should_end  # a download, not a stream that may be idle for ever
    bint is_counted  # its outcome is recorded, which may happen before it ends
    bint passed_early  # a stream that was counted as a success, and may yet fail
    Timer timer
    Slot slot
    Slot probe


cdef class StateMachine:
    cdef readonly Record _record
    cdef Attachment attachment
    cdef Host host
    cdef Threshold threshold
    cdef uint64_t recovery, max_recovery, probes, successes, slow, concurrency, quorum
    cdef uint64_t forced, forced_until, config_version
    cdef readonly uint64_t _admitted  # the number of calls admitted in this process
    cdef Slowest slowest
    cdef tuple ignored, ignore_predicates
    cdef readonly object _fallback
    cdef object on_transition

    cdef Fleet fleet(self) noexcept
    cdef uint64_t recovery_after(self, uint64_t state) noexcept
    cdef bint move(self, Pair seen, uint64_t flags, uint64_t now, dict counts=*) except -1
    cdef bint trip(self, Pair seen, uint64_t now, dict counts=*) except -1
    cdef int apply(self, uint64_t epoch, bint failed, uint64_t now) except -1
    cdef uint64_t hang_timeout(self) noexcept
    cdef bint is_silent(self, uint64_t state, uint64_t now) noexcept
    cdef bint has_only_declined(self, uint64_t epoch, uint64_t now) noexcept
    cdef uint64_t tolerated_failures(self) noexcept
    cdef int fail_lost_calls(self, uint64_t state, uint64_t now) except -1
    cdef Pair current_state(self, uint64_t* now) except *
    cdef bint is_open(self) except -1
    cdef int admit(self, Call* call, bint may_run_long) except -1
    cdef object refusal(self, int verdict)


cdef inline Circuit* circuit_of(StateMachine machine) noexcept:
    return &machine.host.memory.circuits[index_of(machine._record)]


cdef inline uint64_t* latencies_of(StateMachine machine) noexcept:
    return &machine.host.memory.latencies[index_of(machine._record)]
