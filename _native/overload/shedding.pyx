"""Sheds requests whose delay (delay.pxd) is more than their rank is allowed (demand.pxd)."""

cimport cython
from libc.string cimport memset

from ..base.atomics cimport add, store
from ..base.clock cimport MILLISECOND, NEVER, SECOND, read_clock
from ..http.keys cimport KeyHashes, hash_key, request_key
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport AGE_BUCKETS, STRIPES, Demand, Queueing
from ..shm.top_keys cimport HEAVIEST
from .clients cimport holds_loop, note_begin, note_end, note_shed
from .delay cimport estimate_delay, time_waited
from .demand cimport (
    HEAVY, HIGH, LOW, NORMAL, allowed_wait, decay, excess, note_request, pressure_from, rank_of,
)
from .queueing cimport read_request

PRIORITIES = {"low": LOW, "normal": NORMAL, "high": HIGH}


cdef inline size_t _bucket(uint64_t age) noexcept:
    """Ages up to 4 ms, 8 ms, 16 ms and so on."""
    cdef size_t bucket = 0
    while bucket < AGE_BUCKETS - 1 and age > 4 * MILLISECOND << bucket:
        bucket += 1
    return bucket


@cython.final
cdef class Shedder:
    """A `max_wait` of 0 leaves it to the rules, and an empty `key` turns fairness off.

    `find_queue(request, queue)` returns the server's queue, given the one that it returned last, or
    None. `warn()` is called for each request that has no signal of delay.
    """

    def __init__(self, Attachment attachment not None, uint64_t max_wait, key, find_queue,
                 pool_waiting, warn):
        self.attachment = attachment
        self.max_wait = max_wait
        self.key = tuple(key)
        self.lists = KeyLists(attachment, None, self.key, False, attachment.fleet_secret)
        self.find_queue = find_queue
        self.warn = warn
        self.clients = Clients(attachment.host)
        self.app_queue = AppQueue(max_wait, pool_waiting)

    def counts(self):
        """The host's requests shed by priority, its requests by age, and their total age in µs."""
        cdef Queueing* stripes = self.attachment.host.memory.queueing
        return (
            [sum([stripes[s].shed[i] for s in range(STRIPES)]) for i in range(3)],
            [sum([stripes[s].ages[i] for s in range(STRIPES)]) for i in range(AGE_BUCKETS)],
            sum([stripes[s].total_age for s in range(STRIPES)]),
        )

    @property
    def has_signal(self):
        """False if the host's latest request had no signal of delay."""
        return not self.attachment.host.extension.has_no_signal

    cdef int refresh(self, Request request, uint64_t now) except -1:
        """Start afresh after a fork or a reset. Look for the queue again each second."""
        cdef Host host = self.attachment.host
        if self.owner != own_worker_id(host) or self.resets != host.memory.load.resets:
            self.workers, self.queue, self.running = WorkerCount(host), None, 0
            self.owner, self.resets = own_worker_id(host), host.memory.load.resets
            self.clients.has_totals = False
            self.app_queue.reset()
        if self.queue is not None and self.queue.loop is not None and self.queue.loop.has_stopped():
            self.queue = None
        if self.queue is None or now >= self.next_search:
            self.next_search = now + SECOND
            self.queue = <ServerQueue?>self.find_queue(request, self.queue)
            self.workers.raise_to(self.queue.threads)
        return 0

    cdef InFlight arrive(self, Request request):
        """Take a request from the server's queue. Exempt ones must be counted too."""
        cdef InFlight flight = InFlight.__new__(InFlight)
        cdef uint64_t now = read_clock(self.attachment.clock)
        self.refresh(request, now)
        flight.queue, flight.arrived, flight.owner = self.queue, now, self.owner ^ self.resets << 32
        flight.queue.take(self.attachment.host, &flight.signals, self.running,
                          flight.queue.now(self.attachment.clock, now))
        flight.shedder = self
        return flight

    cdef bint holds_too_many(self, InFlight flight) noexcept:
        """Whether a heavy client with slow requests has half of the workers already.

        On an event loop, a slow request may be a long poll that holds nothing. It counts only if
        it holds the loop itself, or while there is a queue for a pool in the app.
        """
        cdef const Place* place = &flight.place
        cdef uint64_t each = 1
        if flight.queue.loop is not None and not holds_loop(place):
            each = self.app_queue.workers()
        return (each and self.workers.own and self.clients.is_slow(place, flight.max_wait)
                and not self.clients.may_run_another(place, each * self.workers.total()))

    cdef bint sheds(self, InFlight flight, Request request, uint64_t max_wait) except -1:
        """Decide on a request, and set its `standing`. `max_wait` is its rules' own, or 0."""
        cdef Signals* signals = &flight.signals
        cdef uint64_t now = flight.arrived, delay, judged
        cdef Demand* demand = flight.queue.demand(self.attachment.host)
        cdef KeyHashes key = KeyHashes(0, 0)
        cdef int rank
        flight.max_wait = max_wait = max_wait or self.max_wait
        if max_wait == 0:
            return False
        if self.key:
            flight.results = hash_key(
                &self.attachment.host.secret, self.key, request, None, None, &key)
            flight.digest = key.first
            self.lists.note(HEAVIEST, request, request_key(key.first, None, flight.results))
            self.clients.find(&flight.place, key.first, now)
            request.standing = self.clients.standing(&flight.place, max_wait, now)
        signals.last_byte = signals.connection = signals.stamp = NEVER
        if signals.since_empty > MILLISECOND or not flight.queue.is_trusted:
            read_request(request, signals)
        if self.max_wait:
            signals.in_app = self.app_queue.delay(request, now)
        rank = rank_of(request.priority, request.standing)
        decay(demand, now, self.max_wait or max_wait)
        judged = delay = estimate_delay(signals, pressure_from(demand, rank), excess(demand))
        # The estimate errs low, which must not let it in while a higher priority is being shed.
        if (signals.at_most != NEVER
                and pressure_from(demand, rank_of(request.priority + 1, HEAVY)) == 1):
            judged = max(delay, signals.at_most)
        flight.is_shed = judged > MILLISECOND and judged > max_wait * allowed_wait(demand, rank)
        note_request(demand, rank, flight.is_shed)
        if flight.is_shed:
            self.app_queue.on_reject(now)
            if flight.queue.threads == 0:  # they are all busy, so they can be counted
                self.workers.raise_to(self.running + 1)
        elif request.standing == HEAVY and request.priority != HIGH:
            flight.is_shed = self.holds_too_many(flight)
        if flight.is_shed and self.key:
            note_shed(&flight.place, now)
        self.count(flight, request, delay)
        return flight.is_shed

    cdef int note_refused(self, InFlight flight, Request request, object refusal) except -1:
        """List the key of a request that was shed, or that came after its deadline."""
        cdef KeyHashes key = KeyHashes(0, 0)
        cdef list results
        if flight is not None and flight.digest:
            key.first, results = flight.digest, flight.results
        else:
            results = hash_key(&self.attachment.host.secret, self.key, request, None, None, &key)
        return self.lists.note_refused(request, request_key(key.first, None, results), refusal)

    cdef int count(self, InFlight flight, Request request, uint64_t delay) except -1:
        cdef Host host = self.attachment.host
        cdef Queueing* counts = &host.memory.queueing[self.owner % STRIPES]
        cdef bint is_blind = not flight.queue.is_trusted and (
            flight.signals.last_byte == flight.signals.stamp == NEVER)
        if flight.is_shed:
            add(&counts.shed[request.priority - <int>LOW], 1)
        if host.extension.has_no_signal != <uint64_t>is_blind:
            store(&host.extension.has_no_signal, is_blind)
        if is_blind:
            self.warn()
            return 0
        add(&counts.ages[_bucket(delay)], 1)
        if delay:
            add(&counts.total_age, delay // 1000)
        return 0


@cython.final
@cython.no_gc  # so that the collector cannot clear `shedder` before the request has ended
@cython.freelist(8)
cdef class InFlight:
    """One request, from the server's queue until its worker is free. It ends when it is freed."""

    def __dealloc__(self):
        self.end()

    cdef int begin(self, Request request, bint has_own_queue) except -1:
        """Note that it is admitted. A wait that a rule allows is no queue in the app."""
        cdef Shedder shedder = self.shedder
        if shedder is None or self.max_wait == 0:
            return 0
        self.is_running = True
        shedder.running += 1
        if shedder.key:
            note_begin(&self.place, self.arrived)
        if self.queue.loop is not None:
            self.queue.loop.admit(self.queue.now(shedder.attachment.clock, self.arrived))
        if shedder.max_wait and not has_own_queue:
            shedder.app_queue.begin(&self.app_flight, request, self.arrived)
        return 0

    cdef void leave_app_queue(self) noexcept:
        if self.app_flight.is_open and self.shedder is not None:
            self.shedder.app_queue.end(&self.app_flight, read_clock(self.shedder.attachment.clock))

    cdef int answered(self) except -1:
        """Note that its response has begun. On an event loop, a stream holds no worker."""
        if self.queue.loop is not None:
            return self.end()
        self.leave_app_queue()
        return 0

    cdef int end(self) except -1:
        """Note that its worker is free. Safe to repeat."""
        cdef Shedder shedder = self.shedder
        cdef uint64_t now, server_now, held = 0
        self.shedder = None
        if shedder is None or self.owner != (
                shedder.attachment.host.mapping.worker_id ^ shedder.resets << 32):
            return 0
        now = read_clock(shedder.attachment.clock)
        server_now = self.queue.now(shedder.attachment.clock, now)
        if self.is_running:
            shedder.running -= 1
            if self.queue.loop is not None:
                held = self.queue.loop.answer(self.max_wait, server_now)
            if shedder.key:
                note_end(&self.place, held > self.max_wait, now)
            if self.app_flight.is_open:
                shedder.app_queue.end(&self.app_flight, now)
        return self.queue.leave(shedder.attachment.host, self.is_shed, server_now)


cdef uint64_t queued_at(InFlight flight, Request request, uint64_t now) except? 0:
    """When the request began to wait, at the latest. `flight` is None if no queue is watched."""
    cdef Signals signals
    if flight is None:
        memset(&signals, 0, sizeof(Signals))
        signals.since_empty = signals.at_most = NEVER
    else:
        signals = flight.signals
    signals.last_byte = signals.connection = signals.stamp = NEVER
    read_request(request, &signals)
    if signals.last_byte != NEVER:
        signals.since_empty = NEVER  # its client has waited since then, in a queue or not
    if flight is None:  # nothing could show that the proxy's clock is behind
        signals.stamp = NEVER
    now = now if flight is None or signals.last_byte != NEVER else flight.arrived
    return now - min(now, time_waited(&signals, 0, 0))
