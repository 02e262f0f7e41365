from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair
from ..base.clock cimport NEVER, SECOND, Clock, divide_up
from ..base.siphash cimport rehash
from ..shm.entry cimport TAG_SHIFT, TICKS_MASK
from ..shm.records cimport Record, generation_of, host_digest
from ..shm.table cimport Spot, Table, fetch_sets, find, note_refusal, write_entry
from .bucket cimport CALENDAR, Drain, Shape, delay_for, drain_of, price_of, time_to_fill
from .intervals cimport choose_code, coded, has_own_code, looks_own
from .rate cimport Rate


cdef enum Source:  # where a charge is decided
    HOST
    LEASED
    PENDING  # Redis has yet to answer
    REDIS
    DEBITED  # in the host's bucket, and Redis is told afterwards

cdef enum Attempt:
    UNDECIDED  # and nothing is changed
    PAID
    DRAINED

cdef enum OnOutage:
    LOCAL
    SHARE
    DENY

cdef enum Salt:  # for `rehash`, to derive a key's extra buckets. The values are a stored format.
    # Applied to a charge's key:
    PREFLIGHT_COUNT_SALT = 1
    PREFLIGHT_DEPOSIT_SALT = 2
    UNKNOWN_PLAN_SALT = 3
    # Applied to a charge's digest:
    REFUSAL_SALT = 1
    SCALED_SALT = 2
    STRIKES_SALT = 3


cdef struct Charge:
    # The request to one bucket.
    PyObject* record  # borrowed
    PyObject* rate  # borrowed
    const Shape* shape
    uint64_t key
    uint64_t digest
    uint64_t limit  # the hash of the name and period: see intervals.pxd
    size_t owner  # the record's index
    uint64_t window, ends  # in a calendar: what was mixed into the key, and when the window ends
    double cost
    uint64_t price  # ticks
    uint64_t max_delay  # nanoseconds: how far ahead tokens may be reserved
    bint shadow  # it may fail without failing the others
    bint listed  # it is shown in headers
    # The result.
    bint taken
    uint64_t delay  # nanoseconds until the tokens are there
    uint64_t debt  # ticks, with the price if it was taken
    uint64_t at
    Drain drain
    # For a fleet only: see fleet_store.pyx.
    Source source
    OnOutage on_outage
    bint exact
    uint64_t extra  # LEASED: its batch's expiry. PENDING: the script's argument. REDIS: the grant
    Shape share


cdef inline uint64_t bucket_digest(Record record, const Shape* shape, uint64_t key) noexcept:
    return rehash(host_digest(record, key) ^ generation_of(record), shape.period)


cdef inline uint64_t limit_digest(Record record, const Shape* shape) noexcept:
    return record.digest + (shape.period << 14)


cdef inline bint write_debt(
    Table* table, uint64_t limit, Drain drain, uint64_t* code, uint64_t digest, Spot* spot,
    uint64_t now
) noexcept nogil:
    """Store a debt. False if another worker has changed the entry since it was read.

    `code` caches the setting's code (intervals.pxd). `spot` is NULL for a new key.
    """
    cdef uint64_t per_ns = drain.ticks_per_ns
    cdef uint64_t ns = divide_up(drain.debt, per_ns) if per_ns > 1 else drain.debt
    cdef uint64_t ticks = ns * per_ns - drain.debt
    cdef Pair entry, seen
    seen.head = seen.tail = 0
    if spot != NULL:
        seen = spot.seen
    entry.tail = now + ns
    if (seen.tail <= now or looks_own(drain, code[0], seen.head)) and drain.interval and (
            has_own_code(table, limit, drain, code[0], entry.tail)):
        entry.head = coded(code[0], ticks)
    else:
        entry.head = choose_code(table, limit, drain, code, seen, ticks, entry.tail, now)
    entry.head |= digest << TAG_SHIFT
    return write_entry(table, digest, spot, entry, now)


cdef inline Attempt try_one_token(
    Table* table, uint64_t limit, const Shape* shape, uint64_t digest, uint64_t now
) noexcept nogil:
    """The fast path of `take_all`: a key has a token, or is far from having one.

    `now` may be early, which can only overstate the debt: by as long as the worker was held up.
    """
    cdef Spot spot
    cdef Drain drain = drain_of(shape, shape.token)
    cdef uint64_t* code = <uint64_t*>&shape.code
    if shape.burst == 0:
        return UNDECIDED
    if not find(table, digest, &spot):  # a new key, or one whose full bucket has made way
        return PAID if write_debt(table, limit, drain, code, digest, NULL, now) else UNDECIDED
    if spot.seen.tail > now:
        if not (looks_own(drain, code[0], spot.seen.head) and spot.seen.tail - now <= shape.deepest
                and has_own_code(table, limit, drain, code[0], 0)):
            return UNDECIDED
        drain.debt += (spot.seen.tail - now) * shape.ticks_per_ns - (~spot.seen.head & TICKS_MASK)
    if drain.debt <= shape.capacity:
        return PAID if write_debt(table, limit, drain, code, digest, &spot, now) else UNDECIDED
    if drain.debt - shape.capacity < SECOND // 2 * shape.ticks_per_ns:
        return UNDECIDED
    note_refusal(&spot, digest, now)
    return DRAINED


cdef inline void prepare(
    Charge* charge, Record record, Rate rate, uint64_t key, double cost, OnOutage on_outage,
    bint exact
) noexcept:
    charge.record = <PyObject*>record
    charge.rate = <PyObject*>rate
    charge.shape = &rate.shape
    charge.key = key
    charge.digest = bucket_digest(record, &rate.shape, key)
    fetch_sets(&record.host.table, charge.digest)
    charge.limit = limit_digest(record, &rate.shape)
    charge.owner = record.index
    charge.window = charge.drain.interval = 0
    charge.cost = cost
    charge.price = price_of(&rate.shape, cost)
    charge.max_delay = 0
    charge.shadow = charge.taken = False
    charge.listed = True
    charge.source = HOST
    charge.on_outage = on_outage
    charge.exact = exact


cdef inline bint lacks_tokens(const Charge* charge) noexcept nogil:
    return charge.delay > charge.max_delay


cdef inline uint64_t until_window_ends(const Charge* charge) noexcept nogil:
    return charge.ends - charge.at if charge.ends > charge.at else 1


cdef inline uint64_t window_kept_until(const Charge* charge) noexcept nogil:
    """Somewhat after its end, for a host whose clock is behind, or is set back."""
    return charge.ends + min(charge.shape.period // 2 + 5 * SECOND, 3600 * SECOND)


cdef inline uint64_t delay_of(const Charge* charge, uint64_t debt, uint64_t price) noexcept nogil:
    """Nanoseconds until the charge's bucket, with this debt, can pay this price."""
    cdef uint64_t delay = delay_for(charge.shape, debt, price)
    if 0 < delay < NEVER and charge.shape.kind == CALENDAR:
        return until_window_ends(charge)
    return delay


cdef inline uint64_t until_full(const Charge* charge) noexcept nogil:
    if charge.shape.kind == CALENDAR:
        return until_window_ends(charge)
    if charge.drain.interval:
        return divide_up(charge.drain.debt, charge.drain.ticks_per_ns)
    return time_to_fill(charge.shape, charge.debt)


cdef inline double time_to_earn(const Charge* charge) noexcept:
    """The nanoseconds in which the charge's rate gives its price."""
    return (<double>charge.price / charge.shape.token * charge.shape.period
            / max((<Rate>charge.rate).count, <uint64_t>1))


cdef inline uint64_t longest_delay(const Charge* charges, size_t count) noexcept nogil:
    cdef uint64_t longest = 0
    cdef size_t i
    for i in range(count):
        if not charges[i].shadow:
            longest = max(longest, charges[i].delay)
    return longest


cdef inline uint64_t latest_due(const Charge* charges, size_t count) noexcept nogil:
    """The time at which the last reserved token is due; 0 if none was reserved."""
    cdef uint64_t latest = 0
    cdef size_t i
    for i in range(count):
        if charges[i].taken and charges[i].delay:
            latest = max(latest, charges[i].at + charges[i].delay)
    return latest


cdef bint take_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void look_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void undo_all(Table* table, Clock clock, Charge* charges, size_t count) noexcept nogil
cdef void take_anyway(Table* table, Clock clock, Charge* charge) noexcept nogil
cdef void overwrite(Table* table, Clock clock, const Charge* charge, uint64_t debt) noexcept nogil
cdef void copy_to_host(Table* table, Clock clock, const Charge* charge) noexcept nogil
cdef void adopt_drain(Charge* charge) noexcept nogil
cdef uint64_t debt_since(const Charge* charge, uint64_t now) noexcept nogil
cdef void give_back(Table* table, Clock clock, Charge* charge) noexcept nogil
