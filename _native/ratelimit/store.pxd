from .charges cimport Charge
from ..shm.host cimport Attachment
from ..redis.script_call cimport Operation, Question


cdef enum Result:
    SHORT
    TAKEN
    ASK  # only Redis can say: send the `question`, then `settle`
    DENIED  # Redis is away, and a rule says to refuse


cdef class Ledger:
    cdef readonly Attachment attachment

    cdef int take(self, Charge* charges, size_t count) except -1
    cdef Question question(self, Operation operation, Charge* charges, size_t count)
    cdef int settle(self, Question question, Charge* charges, size_t count) except -1
    cdef int abandon(self, Question question) except -1
    cdef int look(self, Charge* charges, size_t count) except -1
    cdef int undo(self, Charge* charges, size_t count) except -1
    cdef int refund(self, Charge* charges, size_t count) except -1
