from ..shm.host cimport Attachment
from .charges cimport Charge


cdef enum Result:
    SHORT  # a bucket has too few tokens
    TAKEN
    NEEDS_REDIS  # only Redis can say: send the `script_call`, then `settle`
    DENIED  # Redis is unavailable, and a rule says to refuse

cdef enum Operation:  # as numbered in bucket.lua
    TAKE
    LOOK
    REFUND
    UNDO
    LEASE
    DEBIT
    CHARGE


cdef class PendingCall:
    pass


cdef class Store:
    cdef readonly Attachment attachment
    cdef public bint serves_requests  # the gate has had one

    cdef int take(self, Charge* charges, size_t count) except -1
    cdef int overdraw(self, Charge* charges, size_t count) except -1
    cdef int impose(self, const Charge* ban) except -1
    cdef PendingCall script_call(self, Operation operation, Charge* charges, size_t count)
    cdef int settle(self, PendingCall call, Charge* charges, size_t count) except -1
    cdef int abandon(self, PendingCall call) except -1
    cdef int look(self, Charge* charges, size_t count) except -1
    cdef int undo(self, Charge* charges, size_t count) except -1
    cdef int refund(self, Charge* charges, size_t count) except -1
