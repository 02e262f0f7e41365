"""Watches the queue from which this process takes its requests, to bound the wait of each.

A worker looks at the queue when a request starts and when it ends, but at most every 10 ms. So it
has always just looked when it becomes free. A request that had not arrived by the latest look
therefore found a free worker, and has not waited, however old its connection or its stamp may be.
"""

cimport cython

from ..base.atomics cimport add, load, store
from ..base.clock cimport MILLISECOND, NEVER, read_clock
from ..shm.layout cimport INTAKES
from .arrivals cimport add_sample, arrival_of, had_arrived, last_absent, postpone, restart

SOME = -1
cdef uint64_t LOOK_EVERY = 10 * MILLISECOND
cdef uint64_t LONGEST_ABSENCE = 50 * MILLISECOND


@cython.final
cdef class ServerQueue:
    """`length(is_start)` returns how many requests wait, or SOME if it cannot count them.

    - With no `length`, no queue is visible.
    - `listener` is the inode of a socket from which other processes take requests too, or 0.
    - An idle `loop` bounds the other signals only once `sees_all` says that a server runs on it.
    - `threads` is how many requests the process runs at once, or 0 if that is unknown.
    - `looks_always` is for a `length` that must see each request start and end.
    - Unless it `is_trusted`, `length` serves only as a bound on the other signals.
    - `connections()`, if set, returns how many requests can be waiting at most, or SOME.
    """

    def __init__(self, length=None, *, LoopTurns loop=None, uint64_t listener=0, uint64_t threads=0,
                 bint looks_always=False, bint is_trusted=True, Attachment fake_clock=None):
        self.length = length
        self.loop = loop
        self.listener = listener
        self.threads = threads
        self.looks_always = looks_always
        self.is_trusted = is_trusted and length is not None
        self.attachment = fake_clock
        if fake_clock is not None:
            self.clock = fake_clock.clock

    cdef uint64_t now(self, Clock clock, uint64_t now) noexcept:
        """The time here, given that of the guard's clock. A server does not follow a fake one."""
        return now if clock == self.clock else read_clock(self.clock)

    cdef Intake* intake(self, Host host) noexcept:
        if self.listener:
            return &host.extension.intakes[self.listener % INTAKES]
        return &self.own_intake

    cdef Demand* demand(self, Host host) noexcept:
        """Workers that share a queue must agree on what to shed, or one would do all of it."""
        return &self.own_intake.demand if self.loop is not None else &self.intake(host).demand

    cdef int look(self, Intake* intake, bint is_start, uint64_t now) except -1:
        cdef long long waiting
        self.next_look = 0 if self.looks_always else now + LOOK_EVERY
        waiting = self.length(is_start)
        self.is_length_unknown = waiting < 0
        if waiting > 0:
            add_sample(&self.arrivals, now, load(&intake.taken), waiting)
        elif waiting == 0:
            restart(&self.arrivals, now, load(&intake.taken))
            store(&intake.found_empty, now)
        return 0

    cdef void skip_absence(self, uint64_t empty, uint64_t now) noexcept:
        """Count only the start of a long time in which no request has started or ended.

        What was seen waiting may never have reached the guard: a probe that only connects, or a
        file that outer middleware serves. The worker was then idle, and this request is a new one.
        """
        cdef uint64_t absence = now - min(now, self.last_event)
        self.stood_since = min(now, max(self.stood_since, empty))
        self.last_event = now
        if absence > LONGEST_ABSENCE:
            postpone(&self.arrivals, absence - LONGEST_ABSENCE)
            self.stood_since = min(now, self.stood_since + absence - LONGEST_ABSENCE)

    cdef int bound_by_connections(self, Signals* signals, uint64_t now) except -1:
        """With n connections open, a request came after the one that was taken n before it.

        Clients that each ask again at once keep a queue standing for ever, but it is a short one.
        """
        cdef long long most
        self.taken_here += 1
        signals.by_connections = now - min(now, last_absent(&self.most_arrivals, self.taken_here))
        if signals.uncounted > 4 * LOOK_EVERY and now >= self.next_count:
            self.next_count = now + LOOK_EVERY
            most = self.connections()
            if most >= 0:
                add_sample(&self.most_arrivals, now, self.taken_here, most)
                self.next_count += min(most, 50_000) * MILLISECOND // 50  # many take long to count
        return 0

    cdef int take(self, Host host, Signals* signals, uint64_t running, uint64_t now) except -1:
        """Count a new request, and start its signals."""
        cdef Intake* intake = self.intake(host)
        cdef uint64_t number, empty, earliest, latest
        signals.by_connections = NEVER
        if self.length is None:
            signals.since_empty = signals.at_most = NEVER
            return 0
        add(&intake.taken, 1)
        number, empty = load(&intake.taken), min(now, load(&intake.found_empty))
        self.skip_absence(empty, now)
        if self.is_length_unknown and empty:
            if now >= self.next_look:
                self.look(intake, True, now)
            if self.is_length_unknown or not self.looks_always:
                signals.since_empty = signals.at_most = now - empty
            if self.is_length_unknown and self.is_trusted:
                signals.uncounted = now - min(now, self.stood_since)
        elif had_arrived(&self.arrivals, number):
            earliest, latest = arrival_of(&self.arrivals, number, empty)
            if now >= self.next_look:
                self.look(intake, True, now)
            signals.since_empty = now - empty
            signals.at_most = now - min(now, earliest)
            # With nothing behind it, it may be a new request in the place of one that never came.
            if had_arrived(&self.arrivals, number + 1):
                signals.likely = now - min(now, latest)
        elif self.next_look == 0 and not self.looks_always:  # a new worker was not free before
            signals.since_empty = now - empty
            self.look(intake, True, now)
        else:
            restart(&self.arrivals, now, number)
            store(&intake.found_empty, now)
            if now >= self.next_look:
                self.look(intake, True, now)
        if self.loop is not None:
            self.loop.measure(signals, running, now)
            if not self.sees_all:
                signals.since_empty = signals.at_most = NEVER
        if self.connections is not None and signals.at_most != NEVER:
            self.bound_by_connections(signals, now)
        return 0

    cdef int leave(self, Host host, bint was_shed, uint64_t now) except -1:
        """Note that a worker is free. Shedding must stop as soon as an uncounted queue is gone."""
        self.last_event = now
        if self.length is not None and (
                now >= self.next_look or was_shed and self.is_length_unknown):
            self.look(self.intake(host), False, now)
        return 0
