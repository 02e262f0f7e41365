cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from .charges cimport Charge
from .headers cimport Style
from .holds cimport Hold
from .ledger cimport Ledger
from .request cimport Request
from .rule cimport CompiledRule
from .scaling cimport Ration
from .slots cimport Slot


cdef enum:
    INLINE_CHARGES = 4


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Claim:
    cdef CompiledRule rule
    cdef tuple rates
    cdef uint64_t key
    cdef size_t first, last  # its charges
    cdef bint repeat  # only for its key: a second reading of the one before, or a preflight's
    cdef bint served
    cdef Slot place  # in its rule's queue
    cdef Ration ration
    cdef Hold hold
    cdef Claim next


@cython.final
@cython.freelist(8)
cdef class Permit:
    cdef Ledger ledger
    cdef Style style
    cdef readonly Request request
    cdef readonly object refusal
    cdef readonly bint waiting
    cdef readonly bint patient
    cdef readonly bint watches
    cdef readonly bint has_breaker
    cdef bint served, finished, is_for_view, view_was_refused
    cdef Claim claims
    cdef PyObject* last_claim  # borrowed
    cdef Charge* charges
    cdef size_t size, room
    cdef Charge inline_charges[INLINE_CHARGES]
    cdef bytearray spilled_charges
    cdef Claim blocker  # whose slot last kept the request out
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
    cdef bint occupy(self) except -1
    cdef int vacate(self) except -1
    cdef int admit(self) except -1
    cdef int refuse(self, Claim claim, object refusal) except -1
    cdef int refuse_for_tokens(self, int result) except -1
    cdef int add_headers_to(self, list headers, bint binary) except -1
    cpdef finish(self, int status, object error, bint complete)


cdef inline Permit new_permit(Ledger ledger, Style style, Request request):
    """It holds nothing yet."""
    cdef Permit permit = Permit.__new__(Permit)
    permit.ledger = ledger
    permit.style = style
    permit.request = request
    return permit
