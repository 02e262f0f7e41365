"""Token-bucket arithmetic, as pure functions of an entry, a shape and the time.

A bucket is stored as the time at which it will be full again (GCRA). Its *debt* is how far away
that is. Debts are counted in *ticks*, a fraction of a nanosecond chosen for each rate so that a
token is a whole number of them: sums are then exact and nothing drifts. shm/entry.pxd has
the stored form.

A *setting* is one count and burst of a limit. When it changes, a bucket keeps the tokens used. They
drain at the rate of the setting that last took one.

Two other kinds of bucket use the same sums: a calendar window (calendars.pyx) and a ban (bans.pyx).
"""

from libc.math cimport INFINITY, floor, llround
from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, Wide
from ..base.clock cimport NEVER, divide_up
from ..shm.entry cimport YEAR, decode_span, span_of


cdef enum BucketKind:  # as numbered in bucket.lua
    ROLLING
    CALENDAR  # its debt does not drain, and each window has a bucket of its own
    BAN  # its debt is the ban's time left. A request needs it to be 0, and takes nothing.


cdef struct Shape:  # a setting, as the constants of the arithmetic
    BucketKind kind
    uint64_t period  # nanoseconds
    uint64_t burst  # tokens
    uint64_t ticks_per_ns
    uint64_t token  # ticks
    uint64_t capacity  # ticks
    uint64_t deepest  # nanoseconds: the most debt that spending and reserving can reach
    uint64_t span
    # Ticks between two tokens; unlike `token`, never scaled to a host's share (fallback.pyx). 0 for
    # a bucket whose shape keeps changing, which preserves the share used instead of the tokens.
    uint64_t interval
    uint64_t code  # a cache of the span code that this setting last wrote


cdef struct Drain:
    # A debt, in the ticks of the setting that last took a token.
    uint64_t interval  # in a Charge, 0 if that setting is the charge's own
    uint64_t ticks_per_ns
    uint64_t span
    uint64_t debt


cdef inline Drain drain_of(const Shape* shape, uint64_t debt) noexcept nogil:
    return Drain(shape.interval, shape.ticks_per_ns, shape.span, debt)


cdef inline uint64_t convert(uint64_t ticks, uint64_t interval, uint64_t new) noexcept nogil:
    """Convert ticks to the same tokens at another interval, rounding up; NEVER on overflow."""
    cdef Wide result = (<Wide>ticks * new + interval - 1) // interval
    return NEVER if result > NEVER else <uint64_t>result


cdef inline uint64_t same_share(const Shape* shape, Pair entry, uint64_t now) noexcept nogil:
    """The debt that uses as much of this shape's burst as the entry uses of its own."""
    cdef Wide ns = (
        <Wide>(entry.tail - now) * decode_span(shape.span) // decode_span(span_of(entry.head)))
    return shape.capacity if ns > shape.deepest else <uint64_t>ns * shape.ticks_per_ns


cdef inline uint64_t _in_ticks(const Shape* shape, double cost) noexcept nogil:
    """A cost in ticks, to a billionth of a token."""
    cdef uint64_t billionths
    if cost == 1:
        return shape.token
    if cost == floor(cost):
        return <uint64_t>cost * shape.token
    billionths = max(1, llround((cost - floor(cost)) * 1e9))
    return <uint64_t>cost * shape.token + <uint64_t>(
        (<Wide>shape.token * billionths + 999999999) // 1000000000)


cdef inline uint64_t price_of(const Shape* shape, double cost) noexcept nogil:
    """The ticks that a cost takes; NEVER if it exceeds the burst."""
    return NEVER if shape.burst == 0 or cost > shape.burst else _in_ticks(shape, cost)


cdef inline uint64_t most_debt(const Shape* shape) noexcept nogil:
    """The ticks to which a bucket can be overdrawn: ten years' worth, if that fits."""
    if shape.kind != ROLLING:
        return shape.deepest
    return min(max(shape.deepest, 10 * YEAR), NEVER // 2 // shape.ticks_per_ns) * shape.ticks_per_ns


cdef inline uint64_t full_price(const Shape* shape, double cost) noexcept nogil:
    """Like `price_of`, where a cost may exceed the burst. Only an infinite one is NEVER."""
    if cost <= shape.burst or cost <= most_debt(shape) // shape.token:
        return _in_ticks(shape, cost)
    return NEVER if cost == INFINITY else most_debt(shape)


cdef inline uint64_t delay_for(const Shape* shape, uint64_t debt, uint64_t price) noexcept nogil:
    """Nanoseconds until the bucket can pay. For a calendar window, see `delay_of`."""
    if price == NEVER:
        return NEVER
    if price == 0 or debt + price <= shape.capacity:
        return 0
    return divide_up(debt + price - shape.capacity, shape.ticks_per_ns)


cdef inline uint64_t tokens_left(const Shape* shape, uint64_t debt) noexcept nogil:
    return (shape.capacity - debt) // shape.token if debt < shape.capacity else 0


cdef inline uint64_t time_to_fill(const Shape* shape, uint64_t debt) noexcept nogil:
    return divide_up(debt, shape.ticks_per_ns)


cdef inline uint64_t delay_in(
    const Shape* shape, const Drain* drain, uint64_t price
) noexcept nogil:
    """Like `delay_for`, for a debt that drains at another setting's rate. The price must fit."""
    cdef Wide room = <Wide>(shape.capacity - price) * drain.interval // shape.interval
    return divide_up(drain.debt - <uint64_t>room, drain.ticks_per_ns) if drain.debt > room else 0
