"""The state machine of a waiting request. The caller does the sleeping between its steps."""

cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport load, store, swap
from ..ratelimit.charges cimport latest_due, longest_delay
from .applied cimport AppliedRule
from ..base.clock cimport SECOND, read_clock
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport WAS_ABANDONED
from ..ratelimit.store cimport NEEDS_REDIS, TAKE, TAKEN, PendingCall
from .permit cimport Permit
from ..shm.records cimport count_request
from ..shm.slots cimport queue_of, release_slot, take_slot

from .gate import CONTEXT_KEY
from ..base.refusals import overloaded

cdef uint64_t arrivals = 0


# `first_sync_until` is the host's deadline for ZooKeeper's first answer. If it passed at most
# `recent` ago, the host has already waited. An older deadline was left by an earlier start.

def start_first_sync(Host host not None, uint64_t longest, uint64_t recent):
    """Start the host's wait, unless another worker has. Return the nanoseconds left."""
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
    """Mark the wait as just over. Called throughout an outage, so that no worker waits."""
    store(&host.extension.first_sync_until, read_clock(NULL))


def end_first_sync(Host host not None):
    """Clear the deadline once ZooKeeper has answered, so that the host's next start waits again."""
    store(&host.extension.first_sync_until, 0)


@cython.final
cdef class Waiter:
    """Finishes the decision on a `waiting` permit.

    Call `reserve`; send `script_call`, if there is one; sleep until the time from `settle`; call
    `advance` until it returns 0; and always call `leave`. If `awaits_first_sync`, first sleep
    through `first_sync`, after which the permit may need no more waiting.

    A waiter holds a slot in its rule's host-wide queue. While it waits for a concurrency slot it is
    also in this process's list of waiters, and `wake` is called when it reaches the front. Those
    lists are in order of arrival, so a request that needs several slots keeps its turn in each.
    """

    cdef Permit permit
    cdef object wake
    cdef readonly PendingCall script_call
    cdef int result
    cdef Host host
    cdef uint64_t default_queue, since, resource
    cdef list waiters  # this process's waiters for `resource`, in order of arrival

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
    def awaits_first_sync(self):
        """Whether the gate has deferred its decision until the first sync with ZooKeeper."""
        return self.permit.applied_rules is None

    @property
    def is_first(self):
        return self.waiters is None or self.waiters[0] is self

    cdef bint _queue(self, AppliedRule applied) noexcept:
        cdef uint64_t limit = self.default_queue
        if applied.rule.queue >= 0:
            limit = applied.rule.queue
        return applied.queue_slot.cell != NULL or take_slot(
            self.host, queue_of(applied.rule.record.digest), limit, &applied.queue_slot)

    cdef void _leave_queues(self, AppliedRule but) noexcept:
        cdef AppliedRule applied = self.permit.applied_rules
        while applied is not None:
            if applied is not but:
                release_slot(self.host, &applied.queue_slot)
            applied = applied.next

    cdef int _join_waiters(self, uint64_t resource) except -1:
        cdef Py_ssize_t index
        own_worker_id(self.host)
        self.resource = resource
        self.waiters = self.host.wait_queues.setdefault(resource, [])
        index = len(self.waiters)
        while index and (<Waiter>self.waiters[index - 1]).permit.arrival > self.permit.arrival:
            index -= 1
        self.waiters.insert(index, self)
        return 0

    cdef int _leave_waiters(self) except -1:
        cdef list waiters = self.waiters
        cdef bint was_first = self.is_first
        if waiters is None:
            return 0
        self.waiters = None
        waiters.remove(self)
        if not waiters:
            self.host.wait_queues.pop(self.resource, None)
        elif was_first:
            (<Waiter>waiters[0]).wake()
        return 0

    def first_sync(self):
        """Yield the seconds to sleep, and then have the gate decide."""
        cdef Permit permit = self.permit
        first_sync = permit.store.attachment.first_sync
        if first_sync is not None:
            yield from first_sync.sleeps()
        permit.request.raw[CONTEXT_KEY].gate.resume(permit)

    def reserve(self):
        """Take the tokens, or reserve future ones if the rule allows a wait and its queue has room.
        """
        cdef Permit permit = self.permit
        cdef AppliedRule applied = permit.applied_rules
        cdef size_t i
        cdef bint queued = False
        while applied is not None:
            if not applied.is_extra:
                queued = (applied.rule.wait > 0 and applied.last > applied.first
                          and self._queue(applied))
            for i in range(applied.first, applied.last):
                permit.charges[i].max_delay = applied.rule.wait if queued else 0
            applied = applied.next
        self.result = permit.store.take(permit.charges, permit.size)
        if self.result == NEEDS_REDIS:
            self.script_call = permit.store.script_call(TAKE, permit.charges, permit.size)

    def settle(self):
        """Apply Redis's reply, if any. Return when the tokens are due, or 0 for no wait."""
        cdef Permit permit = self.permit
        cdef AppliedRule applied = permit.applied_rules
        cdef size_t end
        script_call, self.script_call = self.script_call, None
        if script_call is not None:
            self.result = permit.store.settle(script_call, permit.charges, permit.size)
        if self.result != TAKEN:
            permit.refuse_for_tokens(self.result)
            return 0
        while applied is not None:
            has_extra = applied.next is not None and applied.next.is_extra
            end = applied.next.last if has_extra else applied.last
            if longest_delay(permit.charges + applied.first, end - applied.first) == 0:
                release_slot(self.host, &applied.queue_slot)
            applied = applied.next
        return latest_due(permit.charges, permit.size)

    def advance(self):
        """Try to take the slots. Return the nanoseconds left to wait, or 0 once decided."""
        cdef Permit permit = self.permit
        cdef uint64_t waited
        if not permit.waiting:
            return 0
        if permit.take_slots():
            permit.admit()
        if not permit.waiting:
            return 0
        waited = read_clock(permit.store.attachment.clock) - self.since
        self._leave_queues(permit.blocker)
        if waited >= permit.blocker.rule.wait or not self._queue(permit.blocker):
            permit.refuse(permit.blocker, overloaded(permit.blocker.rule.record.name))
            return 0
        if self.waiters is None or self.resource != permit.blocker.held.full_resource:
            self._leave_waiters()
            self._join_waiters(permit.blocker.held.full_resource)
        return permit.blocker.rule.wait - waited

    def leave(self):
        cdef Permit permit = self.permit
        self._leave_queues(None)
        if permit.waiting:  # it was cancelled
            permit.needs_finish = False
            if not permit.is_for_view:
                count_request(self.host, WAS_ABANDONED)
            if self.script_call is not None:
                permit.store.abandon(self.script_call)
            permit.undo()
        self._leave_waiters()
