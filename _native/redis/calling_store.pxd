from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..ratelimit.store cimport Operation
from ..shm.layout cimport RECORDS
from .fallback cimport FallbackStore
from .script_call cimport Fate, Part, ScriptCall


cdef class CallingStore(FallbackStore):
    cdef char[RECORDS] has_had_reply  # in this process, for each rule or limiter

    cdef void end_part(self, ScriptCall script_call, Part* part, Fate fate) noexcept
    cdef int undo_unspent(self, ScriptCall script_call, size_t first, size_t count) except -1
    cdef ScriptCall new_counted_call(self, Operation operation, Charge* charges, size_t count)
    cdef int send_and_forget(self, Operation operation, Charge* charges, size_t count) except -1


cdef uint64_t debt_in_us(const Charge* charge, uint64_t now) noexcept
