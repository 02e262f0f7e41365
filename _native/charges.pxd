from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from .bucket cimport Shape, price_of
from .clock cimport Clock
from .rate cimport Rate
from .siphash cimport vary
from .table cimport Table


cdef struct Charge:
    # What is asked of one bucket.
    PyObject* rate  # borrowed
    const Shape* shape
    uint64_t digest
    uint64_t price  # ticks
    uint64_t patience  # nanoseconds: how far ahead tokens may be reserved
    bint shadow  # it may fail without failing the others
    bint listed  # it is shown in headers
    # What came of it.
    bint taken
    uint64_t delay  # nanoseconds until the tokens are there
    uint64_t debt  # ticks, with the price if it was taken
    uint64_t at


cdef inline void prepare(Charge* charge, Rate rate, uint64_t key, double cost) noexcept:
    charge.rate = <PyObject*>rate
    charge.shape = &rate.shape
    charge.digest = vary(key, rate.shape.period)
    charge.price = price_of(&rate.shape, cost)
    charge.patience = 0
    charge.shadow = charge.taken = False
    charge.listed = True


cdef inline bint is_short(const Charge* charge) noexcept nogil:
    return charge.delay > charge.patience


cdef inline uint64_t longest_delay(const Charge* charges, size_t count) noexcept nogil:
    cdef uint64_t longest = 0
    cdef size_t i
    for i in range(count):
        if not charges[i].shadow:
            longest = max(longest, charges[i].delay)
    return longest


cdef bint take_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void look_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void undo_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void refund(Table* table, Clock clock, Charge* charge) noexcept nogil
