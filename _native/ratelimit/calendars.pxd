from libc.stdint cimport uint64_t

from .bucket cimport ROLLING
from .charges cimport Charge, lacks_tokens


cdef int enter_window(Charge* charge) except -1


cdef inline void allow_delay(Charge* charge, uint64_t longest) noexcept nogil:
    """Let a charge reserve tokens this far ahead. Only a rolling bucket can."""
    charge.max_delay = longest if charge.shape.kind == ROLLING else 0


cdef inline bint can_try_again(const Charge* charge, uint64_t longest) noexcept nogil:
    """Whether a charge has its tokens, or could not reserve them but will have them this soon."""
    return not lacks_tokens(charge) or charge.shape.kind != ROLLING and charge.delay <= longest


cdef inline uint64_t next_try(const Charge* charges, size_t count) noexcept nogil:
    """The time at which every charge will have its tokens, however long ago they were read."""
    cdef uint64_t latest = 0
    cdef size_t i
    for i in range(count):
        if charges[i].delay and not charges[i].shadow:
            latest = max(latest, charges[i].at + charges[i].delay)
    return latest
