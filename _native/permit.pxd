cimport cython
from libc.stdint cimport uint64_t

from .breaker cimport Call
from .charges cimport Charge
from .governor cimport Visit
from .headers cimport Style
from .host cimport Attachment, Host
from .ledger cimport Ledger
from .request cimport Request
from .rule cimport CompiledRule
from .scaling cimport Ration
from .slots cimport Slot


cdef enum:
    INLINE_CHARGES = 4


@cython.final
@cython.freelist(16)
cdef class Claim:
    cdef CompiledRule rule
    cdef tuple rates
    cdef uint64_t key
    cdef size_t first, last  # its charges
    cdef bint repeat  # only for its key: a second reading of the one before, or a preflight's
    cdef bint shadowed, served
    cdef Slot slot, key_slot, place
    cdef Ration ration
    cdef Call call
    cdef Visit visit
    cdef Claim next


@cython.final
cdef class Permit:
    cdef Attachment attachment
    cdef Ledger ledger
    cdef Host host
    cdef Style style
    cdef readonly Request request
    cdef readonly object refusal
    cdef readonly bint waiting
    cdef readonly bint patient
    cdef readonly bint watches
    cdef readonly bint has_breaker
    cdef bint served, finished, is_for_view, view_was_refused
    cdef Claim claims, last_claim
    cdef Charge* charges
    cdef size_t size, room
    cdef Charge inline_charges[INLINE_CHARGES]
    # The slot that last kept the request out.
    cdef Claim blocker
    cdef uint64_t resource
    cdef uint64_t arrival  # its number among the waiters of this process; 0 unless it is one

    cdef int make_room(self, size_t more) except -1
    cdef int append(self, Claim claim) except -1
    cdef int absorb_views(self) except -1
    cdef void overturn(self) noexcept
    cdef int claim(
        self, CompiledRule rule, tuple rates, uint64_t key, double cost, bint repeat
    ) except -1
    cdef int enter(self) except -1
    cdef bint take_rations(self) except -1
    cdef int undo(self) except -1
    cdef bint pass_breakers(self) except -1
    cdef bint can_wait_for_tokens(self) noexcept
    cdef bint take(self, Claim claim, uint64_t resource, uint64_t limit, Slot* slot) except -1
    cdef bint take_for_rule(self, Claim claim) except -1
    cdef bint occupy(self) except -1
    cdef int vacate(self) except -1
    cdef int admit(self) except -1
    cdef int refuse(self, Claim claim, object refusal) except -1
    cdef int refuse_for_tokens(self, int result) except -1
    cdef int add_headers_to(self, list headers, bint binary) except -1
    cpdef finish(self, int status, object error, bint complete)
