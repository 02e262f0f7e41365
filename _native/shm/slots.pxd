from libc.stdint cimport uint64_t

from .host cimport Host
from ..base.siphash cimport rehash


cdef struct Slot:
    uint64_t* cell  # NULL when nothing is held
    uint64_t mark  # the cell's tag and worker id


cdef inline uint64_t key_slots_of(uint64_t key) noexcept nogil:
    """Rehashed, because a global key equals the rule's digest, which names its `concurrency`."""
    return rehash(key, 1)


cdef inline uint64_t queue_of(uint64_t rule) noexcept nogil:
    """The resource that counts a rule's waiters. The rule's own digest counts its requests."""
    return rehash(rule, 2)


cdef inline uint64_t adaptive_slots_of(uint64_t rule, uint64_t worker_id) noexcept nogil:
    """The resource of an adaptive limit. Each process has its own, as it has its own queue."""
    return rehash(rehash(rule, 3), worker_id)


cdef bint take_slot(Host host, uint64_t resource, uint64_t limit, Slot* slot) noexcept
cdef void release_slot(Host host, Slot* slot) noexcept
cdef uint64_t slots_in_use(Host host, uint64_t resource) noexcept
