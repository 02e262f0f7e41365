cimport cython
from libc.stdint cimport uint64_t

from ..shm.layout cimport PLAN_WORDS
from ..shm.records cimport Record


@cython.final
cdef class Plan:
    cdef tuple rates
    cdef uint64_t words[PLAN_WORDS]  # the count and the period of each rate, and then zeros
    cdef uint64_t digest  # 32 bits
    cdef uint64_t compared  # the rule's lowest-plan word when this plan last proved no lower


@cython.final
cdef class Plans:
    cdef Record record
    cdef object find, build

    cdef tuple rates_for(self, Plan plan, uint64_t* key)
    cdef void note(self, Plan plan, uint64_t key) noexcept
    cdef tuple recall(self, uint64_t word)
