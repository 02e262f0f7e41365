"""Writes the rate-limit headers."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeLatin1
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from .bucket cimport delay_for, time_to_fill, tokens_left
from .charges cimport longest_delay
from .clock cimport NEVER, SECOND, divide_up
from .rate cimport Rate

STYLES = {"ietf": IETF, "legacy": LEGACY, "none": NO_HEADERS}

cdef enum:
    # Proxies fail an answer whose headers pass 4 KB. Past this, only the tightest limit is listed.
    ROOM = 1024
    NUMBERS = 80  # the most that follows a label in one item


cdef struct Line:
    char text[ROOM]
    size_t size


cdef inline void _put(Line* line, const char* text, size_t size) noexcept:
    memcpy(line.text + line.size, text, size)
    line.size += size


cdef inline void _put_number(Line* line, uint64_t number) noexcept:
    cdef char[20] digits
    cdef size_t start = 20
    while True:
        start -= 1
        digits[start] = 48 + number % 10
        number //= 10
        if number == 0:
            break
    _put(line, digits + start, 20 - start)


cdef inline object _flush(Line* line, bint binary):
    cdef size_t size = line.size
    line.size = 0
    if binary:
        return PyBytes_FromStringAndSize(line.text, size)
    return PyUnicode_DecodeLatin1(line.text, size, NULL)


cdef inline uint64_t _left(const Charge* charge) noexcept:
    return tokens_left(charge.shape, charge.debt)


cdef uint64_t _span(const Charge* charge, uint64_t retry) noexcept:
    """The seconds that what is left must last: never past the Retry-After of a refusal."""
    cdef uint64_t span
    if charge.shape.burst == 0:
        span = charge.shape.period
    elif not charge.taken and 0 < charge.delay < NEVER:
        span = charge.delay
    elif _left(charge):
        span = time_to_fill(charge.shape, charge.debt)
    else:
        span = delay_for(charge.shape, charge.debt, charge.shape.token)
    return divide_up(min(span, retry), SECOND)


cdef const Charge* _tightest(const Charge* charges, size_t count, size_t* room) noexcept:
    cdef const Charge* tightest = NULL
    cdef const Charge* charge
    cdef size_t i
    for i in range(count):
        charge = &charges[i]
        if not charge.listed:
            continue
        room[0] += len((<Rate>charge.rate).label) + NUMBERS
        if tightest == NULL or charge.delay > tightest.delay or (
                charge.delay == tightest.delay and _left(charge) < _left(tightest)):
            tightest = charge
    return tightest


cdef int _add_legacy(list headers, bint binary, const Charge* charge, uint64_t retry) except -1:
    cdef Line line
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    line.size = 0
    _put_number(&line, (<Rate>charge.rate).count)
    headers.append((b"x-ratelimit-limit" if binary else "X-RateLimit-Limit", _flush(&line, binary)))
    _put_number(&line, _left(charge))
    headers.append(
        (b"x-ratelimit-remaining" if binary else "X-RateLimit-Remaining", _flush(&line, binary)))
    _put_number(&line, now.tv_sec + 1 + _span(charge, retry))
    headers.append((b"x-ratelimit-reset" if binary else "X-RateLimit-Reset", _flush(&line, binary)))
    return 0


cdef int _add_ietf(
    list headers, bint binary, const Charge* charges, size_t count, uint64_t retry
) except -1:
    cdef Line policy, state
    cdef uint64_t left, span
    cdef Rate rate
    cdef size_t i
    policy.size = state.size = 0
    for i in range(count):
        if not charges[i].listed:
            continue
        if state.size:
            _put(&policy, ", ", 2)
            _put(&state, ", ", 2)
        rate = <Rate>charges[i].rate
        left = _left(&charges[i])
        span = _span(&charges[i], retry)
        _put(&policy, rate.policy, len(rate.policy))
        _put(&state, rate.label, len(rate.label))
        # Draft 12 says a and w where drafts 10 and 11 say r and t. Each ignores the other's.
        _put(&state, ";a=", 3)
        _put_number(&state, left)
        _put(&state, ";w=", 3)
        _put_number(&state, span)
        _put(&state, ";r=", 3)
        _put_number(&state, left)
        _put(&state, ";t=", 3)
        _put_number(&state, span)
    headers.append((b"ratelimit-policy" if binary else "RateLimit-Policy", _flush(&policy, binary)))
    headers.append((b"ratelimit" if binary else "RateLimit", _flush(&state, binary)))
    return 0


cdef int add_headers(
    list headers, Style style, bint binary, const Charge* charges, size_t count, bint refused
) except -1:
    cdef size_t room = 0
    cdef const Charge* tightest = _tightest(charges, count, &room)
    cdef uint64_t retry = (longest_delay(charges, count) or SECOND) if refused else NEVER
    if tightest == NULL or style == NO_HEADERS:
        return 0
    if style == LEGACY:
        return _add_legacy(headers, binary, tightest, retry)
    if room <= ROOM:
        return _add_ietf(headers, binary, charges, count, retry)
    if len((<Rate>tightest.rate).label) + NUMBERS <= ROOM:
        _add_ietf(headers, binary, tightest, 1, retry)
    return 0
