from ..ratelimit.charges cimport Charge
from ..shm.host cimport Attachment


cdef void update_copy(Attachment attachment, const Charge* charge) noexcept
cdef void cache_refusal(Attachment attachment, const Charge* charge) noexcept
cdef bint copy_can_refuse(Attachment attachment, const Charge* charge) noexcept
cdef void precharge(Attachment attachment, const Charge* charge) noexcept
