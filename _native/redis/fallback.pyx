"""The outage state that a host's workers share, and the local fallback during an outage."""

from ..base.atomics cimport add, load, store, swap
from ..base.clock cimport NEVER, SECOND, read_clock
from ..ratelimit.bucket cimport Shape, price_of
from ..ratelimit.charges cimport DENY, HOST, PENDING, SHARE
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport DENIED, TAKE
from ..shm.host cimport Attachment, own_worker_id

# For this long after a charge in the local fallback, Redis's replies cannot lower a local debt.
cdef uint64_t FALLBACK_MEMORY = 60 * SECOND


cdef class FallbackStore(Store):
    """The part of ``FleetStore`` that needs no answer from Redis."""

    def __init__(self, Attachment attachment not None, start, send):
        Store.__init__(self, attachment)
        self.start, self.send = start, send
        self.host = attachment.host
        self.state = &self.host.memory.redis

    @property
    def hosts(self):
        return max(1, min(load(&self.state.hosts), <uint64_t>1_000_000))

    @hosts.setter
    def hosts(self, uint64_t count):
        store(&self.state.hosts, count)

    @property
    def in_outage(self):
        return self.host_in_outage()

    @property
    def connected(self):
        """Whether a live worker has heard from Redis since the last outage began."""
        cdef uint64_t worker = load(&self.state.last_responder)
        return worker != 0 and self.host.is_alive(worker) and not self.host_in_outage()

    def stats(self):
        counts = {"hosts": self.hosts, "calls": load(&self.state.calls),
                  "outages": load(&self.state.outages)}
        return {"redis": {"connected": self.connected, "in_outage": self.in_outage, **counts}}

    def set_connected(self, bint reached):
        if reached:
            store(&self.state.last_responder, own_worker_id(self.host))
        else:
            swap(&self.state.last_responder, self.host.mapping.worker_id, 0)

    def retry_start(self):
        """Have the next decision call `start` again, since it failed."""
        self.started = 0

    def begin_outage(self):
        """Mark the host as in an outage. True for the one worker that should log it."""
        if self.host_in_outage() or not swap(&self.state.reporter, 0, own_worker_id(self.host)):
            return False
        store(&self.state.last_responder, 0)
        add(&self.state.outages, 1)
        return True

    def end_outage(self):
        """Clear the host's outage. True for the one worker that should log it."""
        cdef uint64_t reporter = load(&self.state.reporter)
        return reporter != 0 and swap(&self.state.reporter, reporter, 0)

    def take_heartbeat_turn(self, uint64_t interval):
        """True for one worker of the host in each interval."""
        cdef uint64_t now = read_clock(NULL), last = load(&self.state.heartbeat)
        return now - last >= interval and swap(&self.state.heartbeat, last, now)

    cdef bint host_in_outage(self) noexcept:
        # An outage ends with the worker that reported it, or it would outlast a restart.
        cdef uint64_t reporter = load(&self.state.reporter)
        if reporter == 0 or self.host.is_alive(reporter):
            return reporter != 0
        swap(&self.state.reporter, reporter, 0)
        return False

    cdef bint uses_fallback(self) except -1:
        if self.started != own_worker_id(self.host):
            self.started = own_worker_id(self.host)
            self.disconnected = self.send is None
            if self.start is not None:
                self.start(self)
        return self.disconnected or self.host_in_outage()

    cdef bint used_fallback_lately(self, uint64_t now) noexcept:
        """Whether some worker of the host has spent tokens that Redis knows nothing of."""
        return load(&self.state.fallback_until) - now <= 2 * FALLBACK_MEMORY

    cdef int debit(self, Charge charge) except -1:
        """Take from Redis what was already taken in host memory, without waiting for the reply."""
        if not self.uses_fallback():
            charge.source, charge.taken = PENDING, False
            self.send(self, self.script_call(TAKE, &charge, 1))
        return 0

    cdef int take_locally(self, Charge* charges, size_t count) except -1:
        cdef bint denied = False
        cdef uint64_t until = read_clock(self.attachment.clock) + FALLBACK_MEMORY
        cdef size_t i
        if until - load(&self.state.fallback_until) > SECOND:  # so that this is a rare write
            store(&self.state.fallback_until, until)
        scale_to_share(charges, count, self.hosts)
        for i in range(count):
            charges[i].source = HOST
            denied |= charges[i].on_outage == DENY and not charges[i].shadow
        if not denied:
            return Store.take(self, charges, count)
        Store.look(self, charges, count)
        for i in range(count):
            if charges[i].on_outage == DENY:
                charges[i].delay = max(charges[i].delay, SECOND)
        return DENIED


cdef void scale_to_share(Charge* charges, size_t count, uint64_t hosts) noexcept:
    """Scale `share` charges to 1/hosts of their rate. The span and the share used are the same."""
    cdef Charge* charge
    cdef Shape* share
    cdef uint64_t times
    cdef size_t i
    for i in range(count):
        charge = &charges[i]
        share = &charge.share
        if charge.shape == share:
            charge.shape = &(<Rate>charge.rate).shape
            charge.price = price_of(charge.shape, charge.cost)
        if hosts == 1 or charge.on_outage != SHARE or charge.price == NEVER:
            continue
        share[0] = charge.shape[0]
        times = min(hosts, (1ULL << 61) // max(share.token, charge.price) + 1)
        share.token *= times
        charge.price *= times
        if charge.price > share.capacity:  # the share is under one request: space them out
            share.deepest += (charge.price - share.capacity) // share.ticks_per_ns + 1
            share.capacity = charge.price
        charge.shape = share
