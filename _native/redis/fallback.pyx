"""The outage state that a host's workers share, and the local fallback for keys without Redis.

A *total* outage, of every server, stops all of the host's calls. A *partial* one, of some of a
cluster's primaries, is only reported: each worker knows which of its calls cannot be sent.
"""

from ..base.atomics cimport add, load, store, swap
from ..base.clock cimport NEVER, SECOND, read_clock
from ..ratelimit.bucket cimport Shape, full_price, price_of
from ..ratelimit.charges cimport DEBITED, DENY, HOST, PENDING, SHARE, lacks_tokens
from ..ratelimit.rate cimport Rate
from ..ratelimit.store cimport DENIED, SHORT, TAKEN
from ..shm.host cimport Attachment, own_worker_id
from ..shm.layout cimport WORKER_ID_MASK
from .debits cimport add_debit


cdef class FallbackStore(Store):
    """The part of ``FleetStore`` that needs no answer from Redis."""

    def __init__(self, Attachment attachment not None, start, send, on_debit):
        Store.__init__(self, attachment)
        self.start, self.send, self.on_debit = start, send, on_debit
        self.host = attachment.host
        self.state = &self.host.memory.redis

    @property
    def hosts(self):
        return max(1, min(load(&self.state.hosts), <uint64_t>1_000_000))

    @hosts.setter
    def hosts(self, uint64_t count):
        store(&self.state.hosts, count)

    @property
    def in_total_outage(self):
        return self.is_reported(&self.state.reporter)

    @property
    def in_outage(self):
        return self.in_total_outage or self.is_reported(&self.host.extension.partial_reporter)

    @property
    def connected(self):
        """Whether a live worker has heard from Redis since the last total outage began."""
        cdef uint64_t worker = load(&self.state.last_responder)
        return worker != 0 and self.host.is_alive(worker) and not self.in_total_outage

    def stats(self):
        counts = {"hosts": self.hosts, "calls": load(&self.state.calls),
                  "timeouts": load(&self.host.extension.redis_timeouts),
                  "outages": load(&self.state.outages)}
        return {"redis": {"connected": self.connected, "in_outage": self.in_outage, **counts}}

    def connect(self):
        if self.attachment.enabled:
            self.uses_fallback()

    def set_connected(self, bint reached):
        if reached:
            store(&self.state.last_responder, own_worker_id(self.host))
        else:
            swap(&self.state.last_responder, self.host.mapping.worker_id, 0)

    def retry_start(self):
        """Have the next decision call `start` again, since it failed."""
        self.started = 0

    def count_call(self):
        add(&self.state.calls, 1)

    def count_timeout(self):
        add(&self.host.extension.redis_timeouts, 1)

    def begin_outage(self, *, bint total):
        """Mark the host as in an outage. True for the one worker that should log it."""
        cdef bint is_new = not self.in_outage
        cdef uint64_t* reporter = &self.state.reporter
        if not total:
            reporter = &self.host.extension.partial_reporter
        if self.is_reported(reporter) or not swap(reporter, 0, own_worker_id(self.host)):
            return False
        if total:
            store(&self.state.last_responder, 0)
        add(&self.state.outages, is_new)
        return is_new

    def end_outage(self, *, bint partial):
        """Clear a total outage, and our own partial one if asked. True if that was the last.

        Only its reporter can end a partial outage: another worker may not have noticed it.
        """
        cdef uint64_t reporter = load(&self.state.reporter), own = self.host.mapping.worker_id
        cdef bint has_ended = reporter != 0 and swap(&self.state.reporter, reporter, 0)
        if partial and own:
            has_ended |= swap(&self.host.extension.partial_reporter, own, 0)
        return has_ended and not self.in_outage

    def take_heartbeat_turn(self, uint64_t interval):
        """True for one worker of the host in each interval."""
        cdef uint64_t now = read_clock(NULL), last = load(&self.state.heartbeat)
        return now - last >= interval and swap(&self.state.heartbeat, last, now)

    cdef bint is_reported(self, uint64_t* reporter) noexcept:
        # An outage ends with the worker that reported it, or it would outlast a restart.
        cdef uint64_t worker = load(reporter)
        if worker == 0 or worker <= WORKER_ID_MASK and self.host.is_alive(worker):
            return worker != 0
        swap(reporter, worker, 0)
        return False

    cdef bint uses_fallback(self) except -1:
        if self.started != own_worker_id(self.host):
            self.started = own_worker_id(self.host)
            self.disconnected, self.has_new_debits = self.send is None, False
            if self.start is not None:
                self.start(self)
        return self.disconnected or self.is_reported(&self.state.reporter)

    cdef int take_locally(self, Charge* charges, size_t count) except -1:
        """Decide the PENDING charges by `on_outage`, in the host's buckets. Return a Result.

        Those that are taken become DEBITED, and the caller must `owe` them or undo them.
        """
        cdef uint64_t hosts = self.hosts
        cdef int result = TAKEN
        cdef Charge* charge
        cdef size_t i
        for i in range(count):
            charge = &charges[i]
            if charge.source != PENDING:
                continue
            scale_to_share(charge, 1, hosts)
            Store.look(self, charge, 1)
            if charge.on_outage == DENY and not charge.shadow:
                charge.delay, result = max(charge.delay, SECOND), DENIED
            elif result == TAKEN and lacks_tokens(charge) and not charge.shadow:
                Store.take(self, charge, 1)  # it notes the refusal, which keeps the key in memory
                result = result if charge.taken else SHORT
        for i in range(count):
            charge = &charges[i]
            if charge.source != PENDING:
                continue
            if result == TAKEN and not charge.taken:
                result = Store.take(self, charge, 1)
            charge.source = DEBITED if charge.taken else HOST
        return result

    cdef int overdraw_locally(self, Charge* charges, size_t count) except -1:
        """Overdraw the host's buckets in an outage, and have that written back."""
        cdef uint64_t hosts = self.hosts
        cdef Charge* charge
        cdef size_t i
        for i in range(count):
            charge = &charges[i]
            if charge.price:
                if charge.on_outage == SHARE:
                    charge.price *= min(hosts, NEVER // 2 // charge.price)
                Store.overdraw(self, charge, 1)
                self.owe(charge)
        self.announce_debits()
        return TAKEN

    cdef int impose(self, const Charge* ban) except -1:
        Store.impose(self, ban)
        add_debit(self.attachment, ban, ban.debt, 1, NEVER)
        return self.announce_debits()

    cdef void owe(self, const Charge* charge) noexcept:
        """Have a charge that was taken in the host's bucket written back to Redis."""
        cdef uint64_t price = full_price(&(<Rate>charge.rate).shape, charge.cost)
        add_debit(self.attachment, charge, price, charge.price // price, NEVER)

    cpdef int announce_debits(self) except -1:
        if not self.has_new_debits and self.on_debit is not None:
            self.has_new_debits = True
            self.on_debit(self)
        return 0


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
