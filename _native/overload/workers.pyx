"""Counts the requests that the host can run at once: each process holds a slot for each thread."""

cimport cython

from ..base.clock cimport NEVER
from ..shm.slots cimport release_slot, slots_in_use, take_slot

cdef uint64_t WORKERS = 0x776F726B65727321  # a resource of the slot table; the others are hashes


@cython.final
@cython.no_gc
cdef class WorkerCount:
    def __init__(self, Host host not None):
        self.host = host

    def __del__(self):
        for i in range(self.own):
            release_slot(self.host, &self.slots[i])

    cdef void raise_to(self, uint64_t threads) noexcept:
        """Count this process as that many workers, unless it counts as more already."""
        while self.own < min(threads, <uint64_t>MAX_THREADS):
            take_slot(self.host, WORKERS, NEVER, &self.slots[self.own])
            self.own += 1

    cdef uint64_t total(self) noexcept:
        return slots_in_use(self.host, WORKERS)
