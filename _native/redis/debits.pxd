from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..shm.host cimport Attachment
from ..shm.layout cimport Extension


cdef enum Kind:  # of debit, and its row in `Extension.has_debits`
    PROMPT
    BACKLOG


cdef struct Claim:  # what one call has taken from the table, to carry to Redis
    size_t index
    uint64_t ticks  # 0 for none
    uint64_t divisor  # 0 for a prompt debit


cdef bint add_debit(
    Attachment attachment, const Charge* charge, uint64_t ticks, uint64_t divisor, uint64_t most
) noexcept
cdef bint cancel_debit(Attachment attachment, const Charge* charge, uint64_t ticks) noexcept
cdef bint has_debit(Attachment attachment, const Charge* charge) noexcept
cdef uint64_t unacknowledged(Attachment attachment, const Charge* charge) noexcept
cdef Claim claim_debit(Attachment attachment, const Charge* charge) noexcept
cdef Claim claim_listed(Attachment attachment, size_t index, const Charge* charge) noexcept
cdef void end_claim(
    Attachment attachment, const Charge* charge, Claim claim, bint may_have_landed
) noexcept
cdef void mark_set(Extension* extension, size_t index, uint64_t head) noexcept nogil
cdef bint is_listed(Extension* extension, size_t index, Kind kind) noexcept nogil
cdef size_t take_marked_set(
    Extension* extension, Kind kind, size_t start, size_t end
) noexcept nogil
cdef bint has_marked_set(Extension* extension, Kind kind) noexcept nogil
