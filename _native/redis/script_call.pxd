cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..ratelimit.store cimport Operation, PendingCall
from .debits cimport Claim


cdef enum Fate:
    AWAITED
    ANSWERED
    NOT_RUN
    UNKNOWN  # no reply will come, but it may have run


cdef struct Part:  # one key of a call
    Charge charge
    size_t position  # among its caller's charges
    Claim claim
    Fate fate
    bint is_spent  # its request stopped waiting, and the host's bucket admitted it


@cython.final
cdef class ScriptCall(PendingCall):
    cdef readonly Operation operation
    cdef readonly size_t size
    cdef readonly size_t awaited  # keys
    cdef bint abandoned
    cdef Part* parts
    cdef list owners
    cdef uint64_t sent_at, hosts

    cdef int append(self, const Charge* charge, Claim claim) except -1
    cdef bint read(self, bytes reply, size_t first, size_t count, uint64_t now) except -1


cdef ScriptCall empty_script_call(Operation operation, size_t room, uint64_t now, uint64_t hosts)
