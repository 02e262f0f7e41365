"""One call of bucket.lua: what is sent, and what its reply means."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from ..base.atomics cimport Wide
from ..base.clock cimport MILLISECOND, NEVER
from ..ratelimit.bucket cimport CALENDAR, ROLLING, Drain, Shape, full_price, most_debt, price_of
from ..ratelimit.charges cimport REDIS, adopt_drain, delay_of, lacks_tokens, window_kept_until
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport CHARGE, LOOK, TAKE
from ..shm.entry cimport LONGEST_WAIT, YEAR, decode_span, encode_span
from ..shm.records cimport Record


cdef struct Description:  # of one key, as bucket.lua unpacks it
    double per_us, span, full_us, full_ticks, count
    double price_us, price_ticks, extra, shadow, hosts
    double debit_us, debit_ticks, deepest, kind

cdef struct Reply:  # for one key
    double granted, us, ticks, count

cdef enum:
    KEY_SUFFIX = 20 + 1 + 16  # the most: the period, a colon and the hash
    FRAME = 32  # the most that the protocol adds to a word


@cython.final
cdef class ScriptCall(PendingCall):
    """A call's keys and arguments. It copies the charges, as the reply may outlive the request.

    Its keys can go to Redis together, or one by one: `first` and `count` select some.
    """

    def __dealloc__(self):
        PyMem_Free(self.parts)

    cdef int append(self, const Charge* charge, Claim claim) except -1:
        cdef Part* part = &self.parts[self.size]
        cdef Charge* last = &self.parts[self.size - 1].charge if self.size else NULL
        if last == NULL or last.rate != charge.rate or last.record != charge.record:
            self.owners += (<object>charge.rate, <object>charge.record)
        part.charge, part.claim, part.fate = charge[0], claim, AWAITED
        part.is_spent = self.operation == CHARGE
        part.charge.shape = &(<Rate>charge.rate).shape  # never a host's share
        if self.operation == LOOK:
            part.charge.price = price_of(part.charge.shape, charge.cost)
        else:
            part.charge.price = full_price(part.charge.shape, charge.cost)
        self.size += 1
        self.awaited += 1
        return 0

    def key(self, size_t index):
        cdef char[KEY_SUFFIX] suffix
        if index >= self.size:
            raise IndexError(index)
        cdef const Charge* charge = &self.parts[index].charge
        return (<Record>charge.record).prefix + suffix[:_write_suffix(suffix, charge) - suffix]

    def pack(self, size_t first, size_t count):
        """The words that follow the script in an EVAL, in Redis's protocol: `count` + 3 of them."""
        cdef size_t i, length, room = 3 * FRAME + count * (FRAME + KEY_SUFFIX + sizeof(Description))
        cdef char[KEY_SUFFIX] text
        cdef Description description
        cdef bytes prefix
        if first > self.size or count > self.size - first:
            raise IndexError(first)
        for i in range(first, first + count):
            room += len((<Record>self.parts[i].charge.record).prefix)
        cdef bytes buffer = PyBytes_FromStringAndSize(NULL, room + FRAME)
        cdef char* start = PyBytes_AS_STRING(buffer)
        cdef char* end = _write_number_word(start, count)
        for i in range(first, first + count):
            prefix = (<Record>self.parts[i].charge.record).prefix
            length = _write_suffix(text, &self.parts[i].charge) - text
            end = _write_length(end, len(prefix) + length)
            end = _write(end, PyBytes_AS_STRING(prefix), PyBytes_GET_SIZE(prefix))
            end = _write(_write(end, text, length), b"\r\n", 2)
        end = _write_length(_write_number_word(end, self.operation), count * sizeof(Description))
        for i in range(first, first + count):
            description = _describe(&self.parts[i], self)
            end = _write(end, <char*>&description, sizeof(Description))
        return start[:_write(end, b"\r\n", 2) - start]

    cdef bint read(self, bytes reply, size_t first, size_t count, uint64_t now) except -1:
        """Put a reply into the charges. If it is malformed, change nothing and return False."""
        cdef const char* data = reply
        cdef bint is_explained = self.operation != TAKE
        cdef Reply its
        cdef Charge* charge
        cdef size_t i
        if <size_t>len(reply) != count * sizeof(Reply):
            return False
        for i in range(count):
            memcpy(&its, data + i * sizeof(Reply), sizeof(Reply))
            if not (0 <= its.granted < 1e18 and 0 <= its.us < 1e18 and 0 <= its.ticks < 1e8
                    and 0 <= its.count < 1e18):
                return False
        for i in range(count):
            memcpy(&its, data + i * sizeof(Reply), sizeof(Reply))
            charge = &self.parts[first + i].charge
            charge.at = now
            _read(charge, its, self.operation)
            is_explained |= lacks_tokens(charge) and not charge.shadow
        for i in range(0 if is_explained else count):
            charge = &self.parts[first + i].charge
            if charge.drain.interval:  # the script rounds another setting's tokens differently
                charge.delay = max(charge.delay, charge.max_delay + 1)
        return True


cdef inline uint64_t _unit(const Shape* shape) noexcept:
    """The ticks in the script's whole unit: a microsecond, or in a calendar window a token."""
    return shape.token if shape.kind == CALENDAR else 1000 * shape.ticks_per_ns


cdef void _read(Charge* charge, Reply reply, Operation operation) noexcept:
    cdef uint64_t granted = <uint64_t>reply.granted, us = <uint64_t>reply.us
    cdef uint64_t ticks = <uint64_t>reply.ticks, count = <uint64_t>reply.count
    cdef uint64_t per_us = _unit(charge.shape)
    charge.source = REDIS
    charge.taken = operation in (TAKE, CHARGE) and granted
    charge.extra = min(granted, charge.extra)
    if charge.shape.kind != ROLLING:
        count = 0
    elif count == 0 and us > charge.shape.deepest // 1000 and operation == CHARGE:
        count, ticks = (<Rate>charge.rate).count, ticks * 10_000_000 // per_us
    if count:
        charge.drain = _drain_of(charge.shape, count, us, ticks)
        adopt_drain(charge)
    else:
        charge.drain.interval = 0
        us = min(us, charge.shape.deepest * charge.shape.ticks_per_ns // per_us)
        charge.debt = us * per_us + ticks
        charge.delay = delay_of(
            charge, charge.debt - min(charge.debt, charge.price * charge.taken), charge.price)


cdef Drain _drain_of(const Shape* shape, uint64_t count, uint64_t us, uint64_t parts) noexcept:
    """A debt that drains at another count. `parts` are ten-millionths of a microsecond."""
    cdef uint64_t ns = min(us, NEVER // 8000) * 1000
    cdef Drain drain
    drain.ticks_per_ns = min(<uint64_t>1024, NEVER // 4 // max(ns + 1000, shape.period // count))
    drain.interval = <uint64_t>((<Wide>shape.period * drain.ticks_per_ns + count - 1) // count)
    drain.debt = ns * drain.ticks_per_ns + parts % 10_000_000 * drain.ticks_per_ns // 10_000
    drain.span = max(shape.span, encode_span(ns))
    return drain


cdef Description _describe(const Part* part, ScriptCall call) noexcept:
    cdef const Charge* charge = &part.charge
    cdef const Shape* shape = charge.shape
    cdef uint64_t per_us = _unit(shape), full_us = shape.capacity // per_us, price = charge.price
    cdef uint64_t span = decode_span(shape.span), extra = charge.extra, kept_until
    # How far a debit may overdraw the bucket. A deeper debt than a day's would be taken for junk.
    cdef uint64_t overdraft = LONGEST_WAIT // 1000
    if part.claim.divisor:
        overdraft = min(overdraft, full_us)
    if call.operation == CHARGE:
        extra = most_debt(shape) // per_us
    if shape.kind == CALENDAR:  # in place of a span, it has the milliseconds to keep the key
        kept_until = max(window_kept_until(charge), call.sent_at)
        span = min(kept_until - call.sent_at, 2 * YEAR) // MILLISECOND + 1
    # A reset's price must exceed any debt. One that another count wrote can come to 1e31.
    return Description(
        per_us, span, full_us, shape.capacity % per_us, (<Rate>charge.rate).count,
        1e40 if price == NEVER else price // per_us, price % per_us, extra, charge.shadow,
        call.hosts, part.claim.ticks // per_us, part.claim.ticks % per_us, full_us + overdraft,
        <int>shape.kind)


# Each of these returns the end of what it wrote.

cdef inline char* _write(char* to, const char* data, size_t length) noexcept nogil:
    memcpy(to, data, length)
    return to + length


cdef char* _write_decimal(char* to, uint64_t number) noexcept nogil:
    if number >= 10:
        to = _write_decimal(to, number // 10)
    to[0] = c"0" + number % 10
    return to + 1


cdef inline char* _write_length(char* to, uint64_t length) noexcept nogil:
    return _write(_write_decimal(_write(to, b"$", 1), length), b"\r\n", 2)


cdef char* _write_number_word(char* to, uint64_t number) noexcept nogil:
    cdef char[20] digits
    cdef size_t length = _write_decimal(digits, number) - digits
    return _write(_write(_write_length(to, length), digits, length), b"\r\n", 2)


cdef char* _write_suffix(char* to, const Charge* charge) noexcept nogil:
    """The end of the key's name in Redis: PERIOD:HASH."""
    cdef const char* digits = b"0123456789abcdef"
    cdef size_t i
    to = _write(_write_decimal(to, charge.shape.period // 1000), b":", 1)
    for i in range(16):
        to[i] = digits[charge.key >> (60 - 4 * i) & 15]
    return to + 16


cdef ScriptCall empty_script_call(Operation operation, size_t room, uint64_t now, uint64_t hosts):
    """A call to which `room` charges can be appended."""
    cdef ScriptCall script_call = ScriptCall.__new__(ScriptCall)
    script_call.operation, script_call.sent_at, script_call.hosts = operation, now, hosts
    script_call.owners = []
    script_call.parts = <Part*>PyMem_Malloc(room * sizeof(Part))
    if script_call.parts == NULL:
        raise MemoryError
    return script_call
