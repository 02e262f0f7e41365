"""A semaphore's slots on this host: whose turn it is, and taking and releasing them.

Slots are counted in slot cells, and the queue is kept in tickets. With Redis a holder keeps its
ticket too, and Redis says whose turn it is.

Entering and leaving a `Slot` are compiled, so that no signal handler's exception can come between
taking a slot and the ``with`` block that releases it.
"""

cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport load, store
from ..base.clock cimport NEVER, SECOND, read_clock
from ..base.keyhash cimport hash_normalized, normalize_key
from .host cimport Attachment, Host, own_worker_id, refresh
from .layout cimport RECORDS, REFUSED, SERVED, SemaphoreState
from .records cimport Record, count, host_digest, index_of, name_digest
from .slots cimport Slot as Counted
from .slots cimport key_slots_of, queue_of, release_slot, slots_in_use, take_slot
from .tickets cimport KEY_SHIFT, Ticket, Tickets, grant, is_granted, return_ticket, tickets_of

import weakref

from ..base.refusals import overloaded

MAX_WAITERS = 1000  # for one semaphore, on one host
cdef uint64_t REPORTED_FOR = 10 * SECOND  # the fleet's counts, after Redis gave them


def fleet_counts(Host host not None, str name not None):
    """The fleet's holders and waiters as Redis last told this host, or None if that is stale."""
    cdef uint64_t digest = name_digest(host, "semaphore", name)
    cdef SemaphoreState* state
    cdef size_t index
    for index in range(RECORDS):
        state = &host.extension.semaphores[index]
        if host.memory.names[index] == digest and state.answered_at:
            if read_clock(NULL) - load(&state.answered_at) < REPORTED_FOR:
                return {"in_use": load(&state.in_use), "waiting": load(&state.waiting)}
    return None


cdef class Slots:
    """The compiled part of ``Semaphore``, which adds its settings, its waiting, and Redis."""

    cdef readonly Record _record
    cdef readonly Attachment _attachment
    cdef readonly object _fleet  # None without Redis
    cdef readonly object _applied  # what the limits were made from
    cdef Host host
    cdef uint64_t limit, per_key  # NEVER where there is none
    cdef dict waiters  # this process's, by their tickets' heads, in order of arrival
    cdef uint64_t worker_id  # whose waiters they are

    def __init__(self, Record record not None, fleet):
        self._record, self._attachment, self.host = record, record.attachment, record.host
        self._fleet = fleet
        self.limit = self.per_key = NEVER
        self.waiters = {}

    @property
    def _tickets(self):
        return self.tickets()

    @property
    def _own_waiters(self):
        return len(self.own_waiters())

    def _configure(self, limit, per_key, source):
        self._applied = source
        self.limit = NEVER if limit is None else limit
        self.per_key = NEVER if per_key is None else per_key

    def _advance(self, uint64_t hosts):
        """Give this process's waiters the slots that are theirs, and wake them.

        The host decides, as one of so many `hosts`. With 0, only Redis's grants count.
        """
        cdef Slot slot
        cdef uint64_t limit = self.share(hosts)
        in_turn = self.in_turn(limit, NULL) if hosts else ()
        if self._fleet is not None:
            self.share_limits()
        wakes = [
            slot.wake for head, slot in list(self.own_waiters().items())
            if slot.ticket.cell != NULL and (
                slot.take(NEVER, NEVER) if is_granted(&slot.ticket)
                else head in in_turn and slot.take(limit, self.per_key))
        ]
        for wake in wakes:  # only now, since each lets other threads run
            _call_if_alive(wake)

    cdef Tickets tickets(self):
        return tickets_of(self.host, index_of(self._record))

    cdef dict own_waiters(self):
        if self.worker_id != own_worker_id(self.host):  # any are the parent process's
            self.worker_id, self.waiters = own_worker_id(self.host), {}
        return self.waiters

    cdef void share_limits(self) noexcept:
        """Leave the limits in host memory, for whichever worker calls Redis next."""
        cdef SemaphoreState* state = &self.host.extension.semaphores[index_of(self._record)]
        store(&state.limit, self.limit)
        store(&state.per_key, self.per_key)

    cdef uint64_t share(self, uint64_t hosts) noexcept:
        if self.limit == NEVER or hosts == 0:
            return self.limit
        return (self.limit + hosts - 1) // hosts

    cdef uint64_t resource_of(self, uint64_t key) noexcept:
        return key_slots_of(host_digest(self._record, key))

    cdef set in_turn(self, uint64_t limit, const uint64_t* newcomer):
        """The heads of the tickets that the free slots would go to. A newcomer's key is last, as 0.

        The queue is read before the counts, so a waiter that is served meanwhile is never missed.
        """
        cdef uint64_t in_use
        cdef set found = set()
        cdef dict of_keys = {}
        if slots_in_use(self.host, self._record.digest) >= limit:
            return found
        queue = self.tickets().queue()
        if newcomer != NULL:
            queue.append((0, newcomer[0]))
        in_use = slots_in_use(self.host, self._record.digest)
        for head, key in queue:
            if in_use >= limit:
                break
            if self.per_key != NEVER:
                if key not in of_keys:
                    of_keys[key] = slots_in_use(self.host, self.resource_of(key))
                if of_keys[key] >= self.per_key:
                    continue
                of_keys[key] += 1
            in_use += 1
            found.add(head)
        return found

    cdef int wake_first(self) except -1:
        for slot in self.own_waiters().values():
            return _call_if_alive((<Slot>slot).wake)
        return 0


cdef int _call_if_alive(reference) except -1:
    function = reference()
    if function is not None:
        function()
    return 0


async def _nothing():
    pass


@cython.final
@cython.no_gc_clear  # `__del__` needs the semaphore
cdef class Slot:
    """One slot of a semaphore, which is held inside a ``with`` or an ``async with`` block."""

    cdef Slots semaphore
    cdef uint64_t key
    cdef uint64_t wait
    cdef readonly uint64_t _max_wait  # this time: none, if the queue is full
    cdef Counted counted, of_key, in_queue
    cdef Ticket ticket
    cdef object wake  # a weak reference, so that a task that a closed loop has left is collected
    cdef bint is_entered

    def __init__(self, Slots semaphore not None, key, uint64_t wait):
        cdef Record record = semaphore._record
        self.key = hash_normalized(
            &record.attachment.secret, record.seed, normalize_key(key)) >> KEY_SHIFT
        self.semaphore, self.wait = semaphore, wait

    def __enter__(self):
        self.begin()
        try:
            if self.semaphore._attachment.first_sync is not None:
                self.semaphore._attachment.first_sync.wait()
            if self.needs_to_ask():
                self.semaphore._wait(self)
            self.settle()
        except BaseException:
            self.release()
            raise

    def __exit__(self, kind, error, traceback):
        self.release()

    async def __aenter__(self):
        self.begin()
        try:
            if self.semaphore._attachment.first_sync is not None:
                await self.semaphore._attachment.first_sync.wait_async()
            if self.needs_to_ask():
                await self.semaphore._wait_async(self)
            self.settle()
        except BaseException:
            self.release()
            raise

    def __aexit__(self, kind, error, traceback):
        self.release()  # here, since the coroutine might never be awaited
        return _nothing()

    def __del__(self):
        if self.is_entered:
            self.leave()  # Redis hears of it from upkeep: the collector may run under any lock

    def __repr__(self):
        return f"<Slot of {self.semaphore!r}>"

    @property
    def _is_waiting(self):
        return self.ticket.head in self.semaphore.own_waiters()

    @property
    def _is_first(self):
        return next(iter(self.semaphore.own_waiters().values()), None) is self

    def _join(self, wake):
        """Take a ticket, if the host has room. In a full queue, the slot may ask but not wait."""
        cdef Slots semaphore = self.semaphore
        self.wake = weakref.ref(wake)
        if self._max_wait and not take_slot(
                semaphore.host, queue_of(semaphore._record.digest), MAX_WAITERS, &self.in_queue):
            self._max_wait = 0
        if semaphore._fleet is not None:
            semaphore.share_limits()
        if semaphore.tickets().issue(self.key, &self.ticket):
            semaphore.own_waiters()[self.ticket.head] = self

    cdef int begin(self) except -1:
        if self.is_entered:
            raise RuntimeError("this slot is in use; call slot() for each with block")
        self.is_entered, self._max_wait = True, self.wait
        return 0

    cdef bint needs_to_ask(self) except -1:
        """Decide at once if the host can. True if it takes a ticket, for the queue or for Redis."""
        cdef Slots semaphore = self.semaphore
        cdef Host host = semaphore.host
        cdef uint64_t digest = semaphore._record.digest
        refresh(semaphore._attachment)
        if not semaphore._attachment.enabled:
            return False
        semaphore._catch_up()
        if semaphore._fleet is not None:
            return self._max_wait or (
                slots_in_use(host, digest) < semaphore.limit
                and slots_in_use(host, semaphore.resource_of(self.key)) < semaphore.per_key)
        if not slots_in_use(host, queue_of(digest)) or 0 in semaphore.in_turn(
                semaphore.limit, &self.key):
            self.take(semaphore.limit, semaphore.per_key)
        return self._max_wait and self.counted.cell == NULL

    cdef bint take(self, uint64_t limit, uint64_t per_key) except -1:
        """Keys are counted even with no `per_key`, so that one that is published is exact."""
        cdef Slots semaphore = self.semaphore
        cdef Host host = semaphore.host
        if not (take_slot(host, semaphore.resource_of(self.key), per_key, &self.of_key)
                and take_slot(host, semaphore._record.digest, limit, &self.counted)):
            release_slot(host, &self.of_key)
            return False
        if self.ticket.cell != NULL:
            if semaphore._fleet is None:
                return_ticket(host, &self.ticket)
            else:
                grant(&self.ticket)
            release_slot(host, &self.in_queue)
            semaphore.own_waiters().pop(self.ticket.head, None)
        return True

    cdef int settle(self) except -1:
        cdef Slots semaphore = self.semaphore
        if not semaphore._attachment.enabled:
            return 0
        if self.counted.cell == NULL:
            count(semaphore._record, REFUSED)
            raise overloaded(semaphore._record.name)
        count(semaphore._record, SERVED)
        if self.wake is not None:
            self.wake = None
            semaphore.wake_first()  # which polls in its place
        return 0

    cdef bint leave(self) except -1:
        """Give up the slot or the place in the queue. True if Redis may have had its ticket."""
        cdef Slots semaphore = self.semaphore
        cdef bint had_ticket = return_ticket(semaphore.host, &self.ticket)
        release_slot(semaphore.host, &self.counted)
        release_slot(semaphore.host, &self.of_key)
        release_slot(semaphore.host, &self.in_queue)
        semaphore.waiters.pop(self.ticket.head, None)
        self.is_entered, self.wake = False, None
        return had_ticket and semaphore._fleet is not None

    cdef int release(self) except -1:
        cdef bint was_waiter = self.in_queue.cell != NULL
        cdef bint had_ticket = self.leave()
        if self.semaphore._attachment.enabled:
            if had_ticket:
                self.semaphore._tell_fleet(was_waiter)
            self.semaphore.wake_first()
        return 0
