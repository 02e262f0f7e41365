from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from .bucket cimport Shape, price_of
from .clock cimport Clock
from .rate cimport Rate
from .records cimport Record, generation_of, host_digest
from .siphash cimport vary
from .table cimport Table


cdef enum Source:
    HOST
    LEASED
    ASKED  # Redis has yet to answer
    REDIS

cdef enum OnOutage:
    LOCAL
    SHARE
    DENY


cdef struct Charge:
    # What is asked of one bucket.
    PyObject* record  # borrowed
    PyObject* rate  # borrowed
    const Shape* shape
    uint64_t key
    uint64_t digest
    double cost
    uint64_t price  # ticks
    uint64_t patience  # nanoseconds: how far ahead tokens may be reserved
    bint shadow  # it may fail without failing the others
    bint listed  # it is shown in headers
    bint has_glance  # `at` is a time from just before, which will do for the first look
    # What came of it.
    bint taken
    uint64_t delay  # nanoseconds until the tokens are there
    uint64_t debt  # ticks, with the price if it was taken
    uint64_t at
    # For a fleet only: see fleet.pyx.
    Source source
    OnOutage on_outage
    uint64_t extra  # LEASED: its batch's expiry. ASKED: the script's argument. REDIS: the grant
    Shape share


cdef inline void prepare(
    Charge* charge, Record record, Rate rate, uint64_t key, double cost, OnOutage on_outage
) noexcept:
    charge.record = <PyObject*>record
    charge.rate = <PyObject*>rate
    charge.shape = &rate.shape
    charge.key = key
    charge.digest = vary(host_digest(record, key) ^ generation_of(record), rate.shape.period)
    charge.cost = cost
    charge.price = price_of(&rate.shape, cost)
    charge.patience = 0
    charge.shadow = charge.taken = charge.has_glance = False
    charge.listed = True
    charge.source = HOST
    charge.on_outage = on_outage


cdef inline bint is_short(const Charge* charge) noexcept nogil:
    return charge.delay > charge.patience


cdef inline uint64_t longest_delay(const Charge* charges, size_t count) noexcept nogil:
    cdef uint64_t longest = 0
    cdef size_t i
    for i in range(count):
        if not charges[i].shadow:
            longest = max(longest, charges[i].delay)
    return longest


cdef inline uint64_t latest_due(const Charge* charges, size_t count) noexcept nogil:
    """When the last of the tokens that were reserved come; 0 if none was."""
    cdef uint64_t latest = 0
    cdef size_t i
    for i in range(count):
        if charges[i].taken and charges[i].delay:
            latest = max(latest, charges[i].at + charges[i].delay)
    return latest


cdef bint take_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void look_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void undo_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void overwrite(Table* table, Clock clock, const Charge* charge, uint64_t debt) noexcept nogil
cdef uint64_t debt_since(const Charge* charge, uint64_t now) noexcept nogil
cdef void give_back(Table* table, Clock clock, Charge* charge) noexcept nogil
