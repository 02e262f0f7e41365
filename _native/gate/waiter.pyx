"""The decisions of a request that waits. The sleeping in between is done by the caller."""

cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport load, store, swap
from ..ratelimit.charges cimport latest_due, longest_delay
from .applied cimport AppliedRule
from ..base.clock cimport SECOND, read_clock
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport WAS_ABANDONED
from ..ratelimit.store cimport NEEDS_REDIS, TAKEN
from .permit cimport Permit
from ..redis.script_call cimport TAKE, ScriptCall
from ..shm.records cimport count_request
from ..shm.slots cimport queue_of, release_slot, take_slot

from .gate import CONTEXT_KEY
from ..base.refusals import overloaded

cdef uint64_t arrivals = 0


# The host's deadline for ZooKeeper's first answer. One that is no more than `recent` ago means
# that the host has had its wait. An older one was left by an earlier start.

def start_first_sync(Host host not None, uint64_t longest, uint64_t recent):
    """Start the host's wait, unless a worker has. Return the nanoseconds left."""
    cdef uint64_t* until = &host.extension.first_sync_until
    cdef uint64_t seen = load(until), now = read_clock(NULL), most = max(longest, SECOND), left
    if seen == 0 or (seen - now > most and now - seen > recent):
        swap(until, seen, now + longest)
    left = load(until) - read_clock(NULL)
    return min(left, longest) if left <= most else 0


def is_first_sync_over(Host host not None, uint64_t recent):
    cdef uint64_t until = load(&host.extension.first_sync_until)
    return until != 0 and read_clock(NULL) - until <= recent


def give_up_first_sync(Host host not None):
    """Called throughout an outage, so that no worker waits."""
    store(&host.extension.first_sync_until, read_clock(NULL))


def end_first_sync(Host host not None):
    """The host has heard from ZooKeeper, so it may wait again when it next starts."""
    store(&host.extension.first_sync_until, 0)


@cython.final
cdef class Waiter:
    """Call `reserve`; ask the `script_call`, if there is one; sleep until the time from `settle`;
    call `advance` until it returns 0; and always `leave`. One that `is_early` first sleeps through
    `first_sync`, which may leave its permit with nothing to wait for.

    A waiter has a place in its rule's queue, which is the host's. One that waits for a slot also
    stands in a line, which is this process's. `wake` is called when it reaches the front.
    Lines are in order of arrival, so one that needs several slots keeps its turn in each.
    """

    cdef Permit permit
    cdef object wake
    cdef readonly ScriptCall script_call
    cdef int result
    cdef Host host
    cdef uint64_t default_queue, since, resource
    cdef list line

    def __init__(self, Permit permit not None, uint64_t default_queue, wake):
        global arrivals
        arrivals += 1
        permit.arrival = arrivals
        self.permit = permit
        self.host = permit.store.attachment.host
        self.default_queue = default_queue
        self.wake = wake
        self.since = read_clock(permit.store.attachment.clock)

    @property
    def store(self):
        return self.permit.store

    @property
    def arrival(self):
        return self.permit.arrival

    @property
    def is_early(self):
        """Whether the gate has put off its decision until the host has heard from ZooKeeper."""
        return self.permit.applied_rules is None

    @property
    def is_first(self):
        return self.line is None or self.line[0] is self

    cdef bint _queue(self, AppliedRule applied) noexcept:
        cdef uint64_t limit = self.default_queue
        if applied.rule.queue >= 0:
            limit = applied.rule.queue
        return applied.place.cell != NULL or take_slot(
            self.host, queue_of(applied.rule.record.digest), limit, &applied.place)

    cdef void _leave_queues(self, AppliedRule but) noexcept:
        cdef AppliedRule applied = self.permit.applied_rules
        while applied is not None:
            if applied is not but:
                release_slot(self.host, &applied.place)
            applied = applied.next

    cdef int _join_line(self, uint64_t resource) except -1:
        cdef Py_ssize_t place
        own_worker_id(self.host)
        self.resource = resource
        self.line = self.host.lines.setdefault(resource, [])
        place = len(self.line)
        while place and (<Waiter>self.line[place - 1]).permit.arrival > self.permit.arrival:
            place -= 1
        self.line.insert(place, self)
        return 0

    cdef int _leave_line(self) except -1:
        cdef list line = self.line
        cdef bint was_first = self.is_first
        if line is None:
            return 0
        self.line = None
        line.remove(self)
        if not line:
            self.host.lines.pop(self.resource, None)
        elif was_first:
            (<Waiter>line[0]).wake()
        return 0

    def first_sync(self):
        """Yield the seconds to sleep, and then have the gate decide."""
        cdef Permit permit = self.permit
        first_sync = permit.store.attachment.first_sync
        if first_sync is not None:
            yield from first_sync.sleeps()
        permit.request.raw[CONTEXT_KEY].gate.resume(permit)

    def reserve(self):
        """Take the tokens, from the future if need be."""
        cdef Permit permit = self.permit
        cdef AppliedRule applied = permit.applied_rules
        cdef size_t i
        cdef bint queued = False
        while applied is not None:
            if not applied.repeat:
                queued = applied.rule.wait > 0 and applied.last > applied.first and self._queue(applied)
            for i in range(applied.first, applied.last):
                permit.charges[i].max_delay = applied.rule.wait if queued else 0
            applied = applied.next
        self.result = permit.store.take(permit.charges, permit.size)
        if self.result == NEEDS_REDIS:
            self.script_call = permit.store.script_call(TAKE, permit.charges, permit.size)

    def settle(self):
        """Return the time at which the tokens come, or 0 for no wait."""
        cdef Permit permit = self.permit
        cdef AppliedRule applied = permit.applied_rules
        cdef size_t i
        script_call, self.script_call = self.script_call, None
        if script_call is not None:
            self.result = permit.store.settle(script_call, permit.charges, permit.size)
        if self.result != TAKEN:
            permit.refuse_for_tokens(self.result)
            return 0
        while applied is not None:
            i = applied.next.last if applied.next is not None and applied.next.repeat else applied.last
            if longest_delay(permit.charges + applied.first, i - applied.first) == 0:
                release_slot(self.host, &applied.place)
            applied = applied.next
        return latest_due(permit.charges, permit.size)

    def advance(self):
        """Try for the slots. Return the nanoseconds left to wait, or 0 once it is decided."""
        cdef Permit permit = self.permit
        cdef uint64_t waited
        if not permit.waiting:
            return 0
        if permit.occupy():
            permit.admit()
        if not permit.waiting:
            return 0
        waited = read_clock(permit.store.attachment.clock) - self.since
        self._leave_queues(permit.blocker)
        if waited >= permit.blocker.rule.wait or not self._queue(permit.blocker):
            permit.refuse(permit.blocker, overloaded(permit.blocker.rule.record.name))
            return 0
        if self.line is None or self.resource != permit.blocker.held.lacking:
            self._leave_line()
            self._join_line(permit.blocker.held.lacking)
        return permit.blocker.rule.wait - waited

    def leave(self):
        cdef Permit permit = self.permit
        self._leave_queues(None)
        if permit.waiting:  # it was cancelled
            permit.watches = False
            if not permit.is_for_view:
                count_request(self.host, WAS_ABANDONED)
            if self.script_call is not None:
                permit.store.abandon(self.script_call)
            permit.undo()
        self._leave_line()
