cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..ratelimit.store cimport Operation, PendingCall


@cython.final
cdef class ScriptCall(PendingCall):
    cdef readonly Operation operation
    cdef readonly list keys
    cdef readonly list descriptions
    cdef readonly bint answered
    cdef bint abandoned
    cdef Charge* charges
    cdef size_t size
    cdef list owners
    cdef uint64_t sent_at

    cdef bint read(self, bytes reply, uint64_t now) except -1


cdef ScriptCall new_script_call(
    Operation operation, Charge* charges, size_t count, uint64_t now, uint64_t hosts
)
