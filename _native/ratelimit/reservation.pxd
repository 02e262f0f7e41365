cimport cython
from libc.stdint cimport uint64_t

from ..shm.records cimport Record
from .bans cimport Ban
from .bucket cimport Shape
from .charges cimport Charge, OnOutage
from .decision cimport Decision
from .rate cimport RATES_PER_LIMIT
from .store cimport Operation, PendingCall, Store


@cython.final
cdef class Terms:
    cdef tuple rates
    cdef size_t size
    cdef const Shape* only_shape  # set if there is just one rate, and it is rolling
    cdef OnOutage on_outage, keyless_on_outage
    cdef bint exact
    cdef Ban ban

    cdef int fill(
        self, Charge* charges, Record record, uint64_t key, double cost, bint is_keyless
    ) except -1


@cython.final
cdef class Reservation:
    cdef Store store
    cdef Record record
    cdef Terms terms  # the charges borrow its rates
    cdef bint is_for_rule
    cdef Operation operation
    cdef Charge[RATES_PER_LIMIT + 1] charges
    cdef size_t size
    cdef uint64_t wait  # what is left of it
    cdef readonly PendingCall script_call
    cdef readonly Decision decision
    cdef readonly uint64_t due
    cdef readonly bint denied, is_banned, tries_again

    cdef int begin(self, Operation operation, uint64_t key, uint64_t wait) except -1
    cpdef take(self)
    cdef int carry_on(self, int result) except -1
    cdef int conclude(self, int result) except -1
    cdef int conclude_take(self, int result) except -1
    cpdef wait_for_redis(self)
    cpdef settle(self)
