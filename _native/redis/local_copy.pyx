"""The host's copy of a bucket in Redis: the debt in the last reply, and the host's debits since.

It says when a cached refusal ends, and whether `exact=False` may decide at once. It is also where
the local fallback starts.
"""

from libc.stdint cimport uint64_t

from ..base.clock cimport SECOND
from ..base.siphash cimport rehash
from ..ratelimit.bucket cimport BAN
from ..ratelimit.charges cimport REFUSAL_SALT, copy_to_host, lacks_tokens, look_all, overwrite
from ..ratelimit.rate cimport Rate
from .debits cimport has_debit, unacknowledged

# A refusal is cached as a separate drained bucket, which refills in two seconds. For the first
# TRUSTED of those, the local copy may refuse the key. After that only `precharge` reads it.
cdef Rate CACHED_REFUSAL = Rate(1, 2 * SECOND, 1, b"")
CACHED_REFUSAL.shape.interval = 0  # it is no setting of the limit
# Short enough for an operator's reset, start-up and all, to be in force within a second.
cdef uint64_t TRUSTED = 7 * SECOND // 10


cdef void update_copy(Attachment attachment, const Charge* charge) noexcept:
    cdef uint64_t unknown = unacknowledged(attachment, charge)
    cdef uint64_t deepest = charge.shape.deepest * charge.shape.ticks_per_ns
    if charge.shape.kind == BAN:
        if unknown <= 1:  # or else Redis has yet to hear of this host's ban. 1 is only a question.
            copy_to_host(&attachment.host.table, attachment.clock, charge)
    elif unknown:
        overwrite(&attachment.host.table, attachment.clock, charge,
                  min(charge.debt + min(unknown, deepest), deepest))
    else:
        copy_to_host(&attachment.host.table, attachment.clock, charge)


cdef inline Charge _refusal_of(const Charge* charge) noexcept:
    cdef Charge refusal = charge[0]
    refusal.digest = rehash(charge.digest, REFUSAL_SALT)
    refusal.shape = &CACHED_REFUSAL.shape
    return refusal


cdef void cache_refusal(Attachment attachment, const Charge* charge) noexcept:
    cdef Charge refusal = _refusal_of(charge)
    overwrite(&attachment.host.table, attachment.clock, &refusal, refusal.shape.capacity)


cdef bint _was_refused(Attachment attachment, const Charge* charge, uint64_t within) noexcept:
    cdef Charge refusal = _refusal_of(charge)
    look_all(&attachment.host.table, attachment.clock, &refusal, 1)
    return refusal.debt + within * refusal.shape.ticks_per_ns > refusal.shape.capacity


cdef bint copy_can_refuse(Attachment attachment, const Charge* charge) noexcept:
    """Whether a copy that lacks the tokens is recent, or knows more than Redis does."""
    return _was_refused(attachment, charge, TRUSTED) or has_debit(attachment, charge)


cdef void precharge(Attachment attachment, const Charge* charge) noexcept:
    """Debit a refused key's local copy early, so that only one request calls for its token."""
    cdef uint64_t debt = charge.debt + charge.price
    if charge.shape.kind == BAN and not lacks_tokens(charge):
        return
    if debt + charge.price > charge.shape.capacity and _was_refused(attachment, charge, 2 * SECOND):
        cache_refusal(attachment, charge)
        if not lacks_tokens(charge):
            overwrite(&attachment.host.table, attachment.clock, charge, debt)
