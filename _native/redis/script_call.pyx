"""One call of bucket.lua: what is sent, and what its reply means."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from ..base.atomics cimport Wide
from ..base.clock cimport NEVER
from ..ratelimit.bucket cimport Drain, Shape, delay_for
from ..ratelimit.charges cimport PENDING, REDIS, adopt_drain, lacks_tokens
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport TAKE
from ..shm.entry cimport decode_span, encode_span
from ..shm.records cimport Record


@cython.final
cdef class ScriptCall(PendingCall):
    """A call's keys and arguments. It copies the charges, as the reply may outlive the request."""

    def __dealloc__(self):
        PyMem_Free(self.charges)

    cdef bint read(self, bytes reply, uint64_t now) except -1:
        """Parse the reply into the charges. If it is malformed, return False: they are garbage."""
        cdef const char* cursor = reply
        cdef const char* end = cursor + len(reply)
        cdef uint64_t granted, us, ticks, count
        cdef bint is_explained = self.operation != TAKE
        cdef Charge* charge
        cdef size_t i
        for i in range(self.size):
            charge = &self.charges[i]
            granted = _next_number(&cursor)
            us = _next_number(&cursor)
            ticks = _next_number(&cursor)
            count = _next_number(&cursor)
            if max(granted, us, ticks, count) == NEVER:
                return False
            charge.at = now
            charge.source = REDIS
            charge.taken = self.operation == TAKE and granted
            charge.extra = min(granted, charge.extra)
            if count:
                charge.drain = _drain_of(charge.shape, count, us, ticks)
                adopt_drain(charge)
            else:
                charge.drain.interval = 0
                us = min(us, charge.shape.deepest // 1000)
                charge.debt = us * 1000 * charge.shape.ticks_per_ns + ticks
                charge.delay = delay_for(
                    charge.shape, charge.debt - min(charge.debt, charge.price * charge.taken),
                    charge.price)
            is_explained |= lacks_tokens(charge) and not charge.shadow
        for i in range(0 if is_explained else self.size):
            charge = &self.charges[i]
            if charge.drain.interval:  # the script rounds another setting's tokens differently
                charge.delay = max(charge.delay, charge.max_delay + 1)
        self.answered = cursor == end
        return self.answered


cdef Drain _drain_of(const Shape* shape, uint64_t count, uint64_t us, uint64_t parts) noexcept:
    """A debt that drains at another count. `parts` are ten-millionths of a microsecond."""
    cdef uint64_t ns = min(us, NEVER // 8000) * 1000
    cdef Drain drain
    drain.ticks_per_ns = min(<uint64_t>1024, NEVER // 4 // max(ns + 1000, shape.period // count))
    drain.interval = <uint64_t>((<Wide>shape.period * drain.ticks_per_ns + count - 1) // count)
    drain.debt = ns * drain.ticks_per_ns + parts % 10_000_000 * drain.ticks_per_ns // 10_000
    drain.span = max(shape.span, encode_span(ns))
    return drain


cdef uint64_t _next_number(const char** cursor) noexcept:
    """Read up to 18 digits and the space after them, from text that ends in NUL; or NEVER."""
    cdef const char* text = cursor[0]
    cdef uint64_t number = 0
    cdef size_t length = 0
    while c"0" <= text[length] <= c"9":
        number = number * 10 + <uint64_t>(text[length] - c"0")
        length += 1
    cursor[0] = text + length + (text[length] == c" ")
    return number if 0 < length < 19 else NEVER


cdef bytes _describe(const Charge* charge, uint64_t hosts):
    cdef const Shape* shape = charge.shape
    cdef uint64_t per_us = 1000 * shape.ticks_per_ns
    cdef uint64_t price = min(charge.price, shape.deepest * shape.ticks_per_ns)
    cdef double[10] fields = [
        per_us, decode_span(shape.span), shape.capacity // per_us, shape.capacity % per_us,
        price // per_us, price % per_us, charge.extra, charge.shadow, hosts,
        (<Rate>charge.rate).count,
    ]
    return PyBytes_FromStringAndSize(<char*>fields, sizeof(fields))


cdef ScriptCall new_script_call(
    Operation operation, Charge* charges, size_t count, uint64_t now, uint64_t hosts
):
    """Build the call for the charges that are marked PENDING."""
    cdef ScriptCall script_call = ScriptCall.__new__(ScriptCall)
    cdef Charge* charge
    cdef size_t i
    script_call.operation = operation
    script_call.sent_at = now
    script_call.keys, script_call.descriptions, script_call.owners = [], [], []
    script_call.charges = <Charge*>PyMem_Malloc(count * sizeof(Charge))
    if script_call.charges == NULL:
        raise MemoryError
    for i in range(count):
        charge = &charges[i]
        if charge.source == PENDING:
            script_call.charges[script_call.size] = charge[0]
            script_call.size += 1
            script_call.owners += (<object>charge.rate, <object>charge.record)
            script_call.keys.append(b"%b%d:%016x" % (
                (<Record>charge.record).prefix, charge.shape.period // 1000, charge.key))
            script_call.descriptions.append(_describe(charge, hosts))
    return script_call
