"""Gives each setting of a limit its code: see intervals.pxd."""

from ..base.atomics cimport load, swap_pair
from ..shm.mapping cimport has_older_workers


cdef enum:
    # Lower codes are tried first, since release 0.1 reads one as slightly more debt. There are few
    # of them, since eviction treats a debt of twice the span as junk.
    LOWER_CODES = 32
    MAX_CODES = 512  # settings of one limit in use at once; further ones write uncoded entries
    # Uncoded entries of any count may have a setting's own span. Above this many ticks a
    # nanosecond, its inverted ticks would look like theirs, so it takes another code.
    FEW_TICKS = 512


cdef bint _take_code(
    Table* table, uint64_t limit, Drain drain, uint64_t code, uint64_t tail, uint64_t now
) noexcept nogil:
    cdef uint64_t digest = rehash(limit, code)
    cdef uint64_t expiry = min((tail >> EXPIRY_UNIT_SHIFT) + 2, <uint64_t>EXPIRY_MASK)
    cdef uint64_t head = (
        digest >> CELL_TAG_SHIFT << CELL_TAG_SHIFT | expiry << EXPIRY_SHIFT
        | drain.ticks_per_ns - 1)
    cdef Pair seen
    while True:
        seen = load_pair(cell_at(table, digest))
        if is_cell_of(seen, digest, drain):
            if expiry_of(seen) >= expiry:
                return True
        elif seen.head and expiry_of(seen) >= now >> EXPIRY_UNIT_SHIFT:
            return False
        if swap_pair(cell_at(table, digest), seen, head, drain.interval):
            return True


cdef uint64_t _register(
    Table* table, uint64_t limit, Drain drain, uint64_t code, uint64_t tail, uint64_t now
) noexcept nogil:
    """Return the setting's code, trying `code` first; 0 if none is free."""
    cdef uint64_t digest = rehash(limit, code), turn
    if is_cell_of(cell_at(table, digest)[0], digest, drain) and _take_code(
            table, limit, drain, code, tail, now):
        return code
    for turn in range(drain.ticks_per_ns > FEW_TICKS, MAX_CODES):
        code = drain.span + turn - LOWER_CODES if turn > LOWER_CODES else drain.span - turn
        if (turn < drain.span or turn > LOWER_CODES) and _take_code(
                table, limit, drain, code, tail, now):
            return code
    return 0


cdef bint _older_workers_run(Table* table, bint saw_uncoded) noexcept nogil:
    """Checking is a system call, so a no is cached until a worker starts or `saw_uncoded`."""
    cdef uint64_t last_worker_id = load(&table.memory.last_worker_id)
    if last_worker_id == table.last_worker_id and not saw_uncoded:
        return False
    table.last_worker_id = 0 if has_older_workers(table.mapping) else last_worker_id
    return table.last_worker_id != last_worker_id


cdef uint64_t choose_code(
    Table* table, uint64_t limit, Drain drain, uint64_t* last_code, Pair seen, uint64_t ticks,
    uint64_t tail, uint64_t now
) noexcept nogil:
    """The head, less its tag, of the entry that is to replace `seen`."""
    cdef Drain other
    cdef bint was_uncoded
    cdef uint64_t code, span = drain.span
    if drain.interval == 0:
        return span << SPAN_SHIFT | ticks
    was_uncoded = seen.tail > now and not read_drain(table, limit, seen.head, &other)
    if not _older_workers_run(table, was_uncoded):
        code = _register(table, limit, drain, last_code[0], tail, now)
        if code:
            last_code[0] = code
            return coded(code, ticks)
    elif was_uncoded and not is_too_short(span, span_of(seen.head)):
        span = span_of(seen.head)
    if read_drain(table, limit, span << SPAN_SHIFT | ticks, &other):
        ticks = 0  # adds under a nanosecond of debt, so that the entry does not look coded
    return span << SPAN_SHIFT | ticks
