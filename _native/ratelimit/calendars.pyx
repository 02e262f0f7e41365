"""Calendar windows: at most a count in each day, month or other unit of a time zone.

The window's number is mixed into the key, so each window has a bucket of its own, in host memory
and in Redis. Nothing is reset at a boundary. So hosts whose clocks differ cannot undo each other's
counts: each charges the window that its clock is in, and no window admits over its count.
"""

from ..base.clock cimport SECOND, Clock, read_clock, read_date
from ..base.siphash cimport siphash
from ..shm.records cimport Record
from .charges cimport bucket_digest
from .rate cimport Calendar, Rate, Window


cdef Window _window_at(Calendar calendar, uint64_t date) except *:
    cdef Window window = calendar.window
    if not window.start <= date < window.end:
        start, end, window.number = calendar.find(date // SECOND)
        window.start, window.end = max(start, 0) * SECOND, end * SECOND
        window.number = siphash(0, 0, &window.number, sizeof(uint64_t))  # a stored format
        calendar.window = window
    return window


cdef int enter_window(Charge* charge) except -1:
    """Aim a calendar's charge at the current window. A charge that has waited may do so again."""
    cdef Record record = <Record>charge.record
    cdef Clock clock = record.attachment.clock
    cdef uint64_t date = read_date(clock), now = read_clock(clock)
    cdef Window window = _window_at((<Rate>charge.rate).calendar, date)
    charge.key ^= charge.window ^ window.number
    charge.digest = bucket_digest(record, charge.shape, charge.key)
    charge.window, charge.ends = window.number, now + (window.end - date)
    return 0
