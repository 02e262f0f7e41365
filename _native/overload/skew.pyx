"""Allows for proxies whose clocks are behind, which makes their requests look old.

There is a part that is *common* to all proxies. Shedding soon empties a real queue. So the least
age of a window is taken for it, if that is the first window or nothing was served in it. Otherwise
it may rise only as fast as clocks drift, since a standing queue looks the same.

A *laggard* is further behind than the rest. All proxies feed one queue, so if even the youngest of
its requests looks much older than another's in the same window, the difference is its clock's.

Either part falls at once to the age of any request.
"""

cimport cython

from ..base.atomics cimport load, store, swap
from ..base.clock cimport MILLISECOND, NEVER, SECOND, read_clock
from ..base.keyhash cimport hash_text
from ..shm.layout cimport LAGGARDS
from .queueing cimport proxy_of


cdef enum:
    ENOUGH_SAMPLES = 10
    MAX_SUSPECTS = 1024
    LAG_BITS = 24
    LAG_MASK = (1 << 24) - 1

cdef uint64_t WINDOW = 5 * SECOND
cdef uint64_t NOTABLE = 100 * MILLISECOND


@cython.final
cdef class Suspect:
    """A proxy that has sent no request younger than `margin` since this was made."""

    cdef uint64_t margin, least_age, samples
    cdef bint predates_window, is_in_window


cdef uint64_t _lag(uint64_t* laggards, uint64_t proxy, uint64_t age) noexcept:
    cdef uint64_t word
    cdef size_t i
    for i in range(LAGGARDS):
        word = load(&laggards[i])
        if word >> LAG_BITS == proxy:
            if (word & LAG_MASK) * MILLISECOND <= age:
                return (word & LAG_MASK) * MILLISECOND
            swap(&laggards[i], word, proxy << LAG_BITS | age // MILLISECOND)
            return age
        if word == 0:
            break
    return 0


cdef void _note_lag(uint64_t* laggards, uint64_t proxy, uint64_t lag) noexcept:
    """In its own place; else the first with no lag; else another's, who will be found again."""
    cdef size_t i, place = proxy % LAGGARDS
    for i in reversed(range(LAGGARDS)):
        if load(&laggards[i]) & LAG_MASK == 0:
            place = i
    for i in reversed(range(LAGGARDS)):
        if load(&laggards[i]) >> LAG_BITS == proxy:
            place = i
    store(&laggards[place], proxy << LAG_BITS | lag // MILLISECOND)


@cython.final
cdef class Skew:
    def __init__(self, Attachment attachment not None, warn):
        self.attachment = attachment
        self.warn = warn
        self.suspects = {}

    cdef uint64_t true_age(self, Request request, uint64_t age, uint64_t max_wait) except? 0:
        cdef uint64_t* shared = &self.attachment.host.memory.load.skew
        cdef uint64_t* laggards = self.attachment.host.memory.load.laggards
        cdef uint64_t now = read_clock(self.attachment.clock), proxy = 0
        if age > max_wait // 2 or self.suspects or load(laggards):
            proxy = hash_text(&self.attachment.secret, 0, proxy_of(request)) >> LAG_BITS | 1
            self.watch(proxy, age, max_wait // 2)
        if self.samples == 0:
            self.least_age, self.since = age, now
        self.least_age = min(self.least_age, age)
        self.samples += 1
        if now - self.since >= WINDOW and self.samples >= ENOUGH_SAMPLES:
            self.end_window(now)
        if load(shared) > age:
            store(shared, age)
        self.common = min(max(self.common, load(shared)), age)
        age -= self.common
        return age - _lag(laggards, proxy, age) if proxy else age

    cdef void note_served(self, uint64_t now) noexcept:
        self.has_served, self.last_served = self.is_known, now

    cdef int watch(self, uint64_t proxy, uint64_t age, uint64_t margin) except -1:
        cdef Suspect suspect
        if age <= margin:
            self.suspects.pop(proxy, None)
            return 0
        suspect = self.suspects.get(proxy)
        if suspect is None:
            if len(self.suspects) >= MAX_SUSPECTS:  # these peers are clients, as under uwsgi_pass
                self.suspects.clear()
            suspect = self.suspects[proxy] = Suspect()
            suspect.least_age = NEVER
        suspect.margin = margin
        suspect.least_age = min(suspect.least_age, age)
        suspect.samples += 1
        suspect.is_in_window = True
        return 0

    cdef int end_window(self, uint64_t now) except -1:
        cdef Suspect suspect
        cdef bint is_notable
        self.common += (now - self.since) // 10000 if self.has_served else self.least_age
        self.common = min(self.common, self.least_age)
        self.samples = self.has_served = 0
        self.is_known = True
        # Other workers are told only after a spell with nothing served. Otherwise each generation
        # of them would add a standing queue to the skew that it had inherited.
        if now - self.last_served >= WINDOW // 2:
            store(&self.attachment.host.memory.load.skew, self.common)
        is_notable = self.common > NOTABLE
        for proxy, suspect in list(self.suspects.items()):
            # One that came in mid-window may have met a queue that the window's youngest did not.
            if (suspect.predates_window and suspect.is_in_window
                    and suspect.samples >= ENOUGH_SAMPLES):
                if suspect.least_age > self.least_age + suspect.margin:
                    _note_lag(self.attachment.host.memory.load.laggards, proxy,
                              suspect.least_age - self.least_age)
                    is_notable = True
                suspect.least_age, suspect.samples = NEVER, 0
            suspect.predates_window, suspect.is_in_window = True, False
        if is_notable:
            self.warn("skew")
        return 0
