"""Sheds requests by how long they have queued, after CoDel.

A burst may use all of `max_wait`. But a queue that has not been empty for twice that long is
*standing*: it adds delay and no throughput. It is then cut to a fifth of `max_wait` for low
priority and two fifths for normal. Low priority is served only from a queue shorter than normal
ones may stand in, so it goes first, and high priority last.

Threaded and async workers each have a queue of their own, so this state is the process's.
"""

cimport cython

from ..base.atomics cimport add
from ..base.clock cimport MILLISECOND, NEVER, read_clock
from ..shm.host cimport own_worker_id
from ..shm.layout cimport AGE_BUCKETS, STRIPES, Queueing
from .demand cimport HIGH, LOW, NORMAL, UNSET
from .queueing cimport header_age, socket_age

PRIORITIES = {"low": LOW, "normal": NORMAL, "high": HIGH}

cdef uint64_t[3] FIFTHS = [1, 2, 5]
cdef uint64_t TICK = 10 * MILLISECOND  # the kernel's ages are no finer, at worst


cdef inline size_t _bucket(uint64_t age) noexcept:
    """Ages up to 4 ms, 8 ms, 16 ms and so on."""
    cdef size_t bucket = 0
    while bucket < AGE_BUCKETS - 1 and age > 4 * MILLISECOND << bucket:
        bucket += 1
    return bucket


@cython.final
cdef class Shedder:
    """A `max_wait` of 0 leaves it to the rules. `warn` is told once of "silence" and of "skew"."""

    def __init__(self, Attachment attachment not None, uint64_t max_wait, warn):
        self.attachment = attachment
        self.max_wait = max_wait
        self.warn = warn
        self.skew = Skew(attachment, warn)

    def counts(self):
        """The host's requests shed by priority, its requests by age, and their total age in µs."""
        cdef Queueing* stripes = self.attachment.host.memory.queueing
        return (
            [sum([stripes[s].shed[i] for s in range(STRIPES)]) for i in range(3)],
            [sum([stripes[s].ages[i] for s in range(STRIPES)]) for i in range(AGE_BUCKETS)],
            sum([stripes[s].total_age for s in range(STRIPES)]),
        )

    cdef uint64_t age_of(self, Request request, uint64_t max_wait) except? 0:
        cdef uint64_t age = socket_age(request), stamped = header_age(request)
        if age == NEVER:
            age = request.lag
        if stamped == NEVER:
            return age
        stamped = self.skew.true_age(request, stamped, max_wait)
        return stamped if age == NEVER else max(age, stamped)

    cdef bint sheds(self, Request request, Priority priority, uint64_t max_wait) except -1:
        """`max_wait` is the rules' own, or 0."""
        cdef uint64_t age, now, interval, usual = self.max_wait or max_wait
        cdef Queueing* counts
        cdef bint shed
        if usual == 0:
            return False
        age = self.age_of(request, usual)
        if age == NEVER:
            self.warn("silence")
            return False
        now = read_clock(self.attachment.clock)
        interval = 2 * usual
        if age <= max(usual // 10, TICK) or now - min(now, age) > self.last_seen + interval:
            self.last_empty = now
        self.last_seen = now
        max_wait = max_wait or usual
        priority = NORMAL if priority == UNSET else priority
        if now < self.standing_until or now - self.last_empty >= interval:
            shed = age > max(max_wait * FIFTHS[priority + 1] // 5, min(max_wait, TICK))
            # It stands for as long as cutting is what keeps it short.
            if shed and now - self.last_empty >= interval // 4:
                self.standing_until = now + interval
        else:
            shed = age > max_wait
        host = self.attachment.host
        counts = &host.memory.queueing[own_worker_id(host) % STRIPES]
        add(&counts.ages[_bucket(age)], 1)
        add(&counts.total_age, age // 1000)
        if shed:
            add(&counts.shed[priority + 1], 1)
        else:
            self.skew.note_served(now)
        return shed
