from .charges cimport Charge
from ..shm.host cimport Attachment
from ..redis.script_call cimport Operation, ScriptCall


cdef enum Result:
    SHORT  # a bucket has too few tokens
    TAKEN
    NEEDS_REDIS  # only Redis can say: send the `script_call`, then `settle`
    DENIED  # Redis is unavailable, and a rule says to refuse


cdef class Store:
    cdef readonly Attachment attachment

    cdef int take(self, Charge* charges, size_t count) except -1
    cdef ScriptCall script_call(self, Operation operation, Charge* charges, size_t count)
    cdef int settle(self, ScriptCall script_call, Charge* charges, size_t count) except -1
    cdef int abandon(self, ScriptCall script_call) except -1
    cdef int look(self, Charge* charges, size_t count) except -1
    cdef int undo(self, Charge* charges, size_t count) except -1
    cdef int refund(self, Charge* charges, size_t count) except -1
