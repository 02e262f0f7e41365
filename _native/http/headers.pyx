"""Writes the rate-limit headers."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_New
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from ..ratelimit.bucket cimport tokens_left
from ..ratelimit.charges cimport delay_of, longest_delay, until_full
from ..base.clock cimport NEVER, SECOND, divide_up
from ..ratelimit.rate cimport Rate

STYLES = {"ietf": IETF, "legacy": LEGACY, "none": NO_HEADERS}

cdef enum:
    # Proxies reject over 4 KB of headers. Past this, only the tightest limit is listed.
    ROOM = 1024
    NUMBERS = 80  # the most bytes that follow a label in one item


cdef struct Line:
    char text[ROOM]
    size_t size


cdef inline void _put(Line* line, const char* text, size_t size) noexcept:
    memcpy(line.text + line.size, text, size)
    line.size += size


cdef inline void _put_number(Line* line, uint64_t number) noexcept:
    cdef size_t size = 1
    cdef uint64_t rest = number
    cdef char* end
    while rest >= 100:
        rest //= 100
        size += 2
    line.size += size + (rest >= 10)
    end = line.text + line.size
    while number >= 10:
        end -= 2
        end[0] = 48 + number % 100 // 10
        end[1] = 48 + number % 10
        number //= 100
    if rest < 10:
        end[-1] = 48 + number


cdef inline object _flush(Line* line, bint binary):
    cdef size_t size = line.size
    line.size = 0
    if binary:
        return PyBytes_FromStringAndSize(line.text, size)
    text = PyUnicode_New(size, 127)  # labels are ASCII
    memcpy(PyUnicode_DATA(text), line.text, size)
    return text


cdef inline uint64_t _left(const Charge* charge) noexcept:
    return tokens_left(charge.shape, charge.debt)


cdef uint64_t _reset_seconds(const Charge* charge, uint64_t retry) noexcept:
    """Return the seconds until the limit resets, capped at a refusal's Retry-After."""
    cdef uint64_t span
    if charge.shape.burst == 0:
        span = charge.shape.period
    elif not charge.taken and 0 < charge.delay < NEVER:
        span = charge.delay
    elif _left(charge):
        span = until_full(charge)
    else:
        span = delay_of(charge, charge.debt, charge.shape.token)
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
    _put_number(&line, now.tv_sec + 1 + _reset_seconds(charge, retry))
    headers.append((b"x-ratelimit-reset" if binary else "X-RateLimit-Reset", _flush(&line, binary)))
    return 0


cdef tuple _policy(const Charge* charges, size_t count, bint binary):
    cdef Line line
    cdef size_t i
    line.size = 0
    for i in range(count):
        if charges[i].listed:
            if line.size:
                _put(&line, ", ", 2)
            _put(&line, (<Rate>charges[i].rate).policy, len((<Rate>charges[i].rate).policy))
    return b"ratelimit-policy" if binary else "RateLimit-Policy", _flush(&line, binary)


cdef inline tuple _one_policy(const Charge* charge, bint binary):
    cdef Rate rate = <Rate>charge.rate
    if rate.text_header is None:
        rate.binary_header = _policy(charge, 1, True)
        rate.text_header = _policy(charge, 1, False)
    return rate.binary_header if binary else rate.text_header


cdef int _add_ietf(
    list headers, bint binary, const Charge* charges, size_t count, uint64_t retry
) except -1:
    cdef Line line
    cdef size_t i, start, middle, end
    line.size = 0
    for i in range(count):
        if not charges[i].listed:
            continue
        if line.size:
            _put(&line, ", ", 2)
        _put(&line, (<Rate>charges[i].rate).label, len((<Rate>charges[i].rate).label))
        start = line.size
        _put(&line, ";a=", 3)
        _put_number(&line, _left(&charges[i]))
        middle = line.size
        _put(&line, ";w=", 3)
        _put_number(&line, _reset_seconds(&charges[i], retry))
        # Draft 12 says a and w where drafts 10 and 11 say r and t. Each ignores the other's.
        end = line.size
        _put(&line, line.text + start, end - start)
        line.text[end + 1] = b"r"
        line.text[end + 1 + middle - start] = b"t"
    headers.append(_one_policy(charges, binary) if count == 1 else _policy(charges, count, binary))
    headers.append((b"ratelimit" if binary else "RateLimit", _flush(&line, binary)))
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
