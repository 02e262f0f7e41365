"""Counts what is in flight on the host: requests of a rule or a key, waiters, calls and probes.

There is no shared total, which a killed worker would leave too high for ever. Each process counts
its own slots of a resource in a cell that has its worker id, and the total is the sum of the cells
of live workers. A process adds to its count first and then checks the total, so two that race
for the last slot cannot both have it; both back off, and try again.

Cells are found by linear probing from the resource's home cell. `Memory.reach` bounds the probe.
"""

from ..base.atomics cimport load, swap
from .host cimport own_worker_id
from .layout cimport SLOT_CELLS, WORKER_ID_MASK, Memory, raise_to


cdef extern from *:
    const uint64_t ONE "(1ULL << 20)"
    const uint64_t COUNT_MASK "(0xFFFFULL << 20)"
    const uint64_t TAG_MASK "(~0ULL << 36)"

cdef enum:
    MAX_PROBE = 4096
    ATTEMPTS = 100


cdef inline uint64_t* _cell(Memory* memory, uint64_t resource, uint64_t distance) noexcept:
    return &memory.slots[(resource % SLOT_CELLS + distance) % SLOT_CELLS]


cdef inline uint64_t* _reach(Memory* memory, uint64_t resource) noexcept:
    return &memory.reach[resource % SLOT_CELLS >> 3]


cdef uint64_t _total(Host host, uint64_t resource, bint reap) noexcept:
    cdef uint64_t total = 0, seen, distance
    cdef uint64_t* cell
    for distance in range(min(load(_reach(host.memory, resource)), <uint64_t>MAX_PROBE)):
        cell = _cell(host.memory, resource, distance)
        seen = load(cell)
        if seen and (seen ^ resource) & TAG_MASK == 0:
            if reap and not host.is_alive(seen & WORKER_ID_MASK):
                swap(cell, seen, 0)
            else:
                total += (seen & COUNT_MASK) // ONE
    return total


cdef uint64_t* _increment(Memory* memory, uint64_t resource, uint64_t mark) noexcept:
    cdef uint64_t seen, distance
    cdef uint64_t* cell
    for distance in range(MAX_PROBE):
        cell = _cell(memory, resource, distance)
        seen = load(cell)
        if seen == 0 or seen & ~COUNT_MASK == mark and seen & COUNT_MASK != COUNT_MASK:
            raise_to(_reach(memory, resource), distance + 1)
            if swap(cell, seen, (seen | mark) + ONE):
                return cell
    return NULL


cdef bint take_slot(Host host, uint64_t resource, uint64_t limit, Slot* slot) noexcept:
    slot.mark = resource & TAG_MASK | own_worker_id(host)
    for _ in range(ATTEMPTS):
        if _total(host, resource, False) >= limit and _total(host, resource, True) >= limit:
            break
        slot.cell = _increment(host.memory, resource, slot.mark)
        if slot.cell == NULL:  # the cells may be full of junk, or of dead workers' slots
            host.reap_slots()
            slot.cell = _increment(host.memory, resource, slot.mark)
        if slot.cell == NULL:
            break
        if _total(host, resource, False) <= limit:
            return True
        release_slot(host, slot)
    return False


cdef void release_slot(Host host, Slot* slot) noexcept:
    """Give a slot back. Does nothing a second time, or to a parent's slot in a forked child."""
    cdef uint64_t seen
    if slot.cell != NULL and slot.mark & WORKER_ID_MASK == host.mapping.worker_id:
        seen = load(slot.cell)
        if seen & ~COUNT_MASK == slot.mark:
            swap(slot.cell, seen, seen - ONE if seen & COUNT_MASK > ONE else 0)
    slot.cell = NULL


cdef uint64_t slots_in_use(Host host, uint64_t resource) noexcept:
    return _total(host, resource, True)
