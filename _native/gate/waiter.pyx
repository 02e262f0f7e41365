"""The state machine of a waiting request. The caller does the sleeping between its steps."""

cimport cython
from libc.stdint cimport uint64_t

from ..base.atomics cimport load, store, swap
from ..ratelimit.calendars cimport allow_delay, can_try_again, enter_window, next_try
from ..ratelimit.charges cimport latest_due, longest_delay
from .applied cimport AppliedRule
from ..base.clock cimport MILLISECOND, NEVER, SECOND, read_clock
from ..base.deadlines cimport current_deadline, nanoseconds_left
from .held_slots cimport HeldSlots
from ..shm.host cimport Host, own_worker_id
from ..shm.layout cimport WAS_ABANDONED
from ..ratelimit.store cimport NEEDS_REDIS, SHORT, TAKE, TAKEN, PendingCall
from .permit cimport Permit
from .priority cimport AGES, mark_waiter, priority_queue_of
from ..shm.records cimport count_request
from ..shm.slots cimport Slot, queue_of, release_slot, take_slot

from .gate import CONTEXT_KEY

cdef uint64_t arrivals = 0
# The least default for a priority's queue. At half of capacity, n are waiting 1 / 2 ** n of the
# time, however many slots there are, so this loses under 0.5%.
cdef uint64_t PRIORITY_QUEUE = 8


# `first_sync_until` is the host's deadline for the fleet's live config. If it passed at most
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
    """Clear the deadline after a sync, so that the host's next start waits again."""
    store(&host.extension.first_sync_until, 0)


@cython.final
cdef class Waiter:
    """Finishes the decision on a `waiting` permit.

    Call `reserve`; send `script_call`, if there is one; sleep until the time from `settle`, and
    start again if `tries_again`; call `advance` until it returns 0; and always call `leave`. If
    `awaits_first_sync`, first sleep through `first_sync`, after which it may need no more waiting.

    A waiter holds a slot in its rule's host-wide queue. While it waits for a concurrency slot it is
    also in this process's list of waiters, and `wake` is called when it reaches the front. Those
    lists are in order of priority and then arrival, so a request that needs several slots keeps its
    turn in each. Other processes see its turn by a marker: see priority.pyx.
    """

    cdef Permit permit
    cdef object wake
    cdef readonly PendingCall script_call
    cdef int result
    cdef readonly bint tries_again  # it waits for a new window, whose tokens cannot be reserved
    cdef uint64_t slept  # for such windows
    cdef uint64_t time_left  # until the request's deadline, from `since`
    cdef Host host
    cdef uint64_t default_queue, since, resource
    cdef list waiters  # this process's waiters for `resource`, in order of `place`
    cdef readonly uint64_t place
    cdef Slot marker, priority_queue_slot

    def __init__(self, Permit permit not None, uint64_t default_queue, wake):
        global arrivals
        arrivals += 1
        permit.turn.arrival = arrivals
        self.permit = permit
        self.host = permit.store.attachment.host
        self.default_queue = default_queue
        self.wake = wake
        self.since = read_clock(permit.store.attachment.clock)
        self.time_left = nanoseconds_left(current_deadline())

    @property
    def store(self):
        return self.permit.store

    @property
    def awaits_first_sync(self):
        """Whether the gate has deferred its decision until the host's first sync."""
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

    cdef bint _queue_by_priority(self, AppliedRule applied) noexcept:
        """Queue within a bound of its priority's own, which lower priorities cannot use up."""
        cdef uint64_t rule = applied.rule.record.digest
        cdef uint64_t limit = max(self.default_queue, PRIORITY_QUEUE)
        if applied.rule.queue >= 0:
            limit = applied.rule.queue
        if self.priority_queue_slot.cell == NULL and not take_slot(
                self.host, priority_queue_of(rule, self.permit.turn.priority), limit,
                &self.priority_queue_slot):
            return False
        return applied.queue_slot.cell != NULL or take_slot(
            self.host, queue_of(rule), NEVER, &applied.queue_slot)

    cdef void _mark(self, HeldSlots held, uint64_t waited) noexcept:
        """Show other processes this waiter's priority and age, if its slots go by priority."""
        cdef Permit permit = self.permit
        cdef uint64_t step, age
        if held.goes_by_priority(self.resource, &permit.turn):
            # One scale for all of the rule's waiters, or one could yield to a waiter behind it.
            step = held.longest_wait(&permit.turn, True) // AGES + 1
            age = min(waited // step + 1, <uint64_t>AGES)
            if <int>age != permit.turn.age:
                permit.turn.age = age
                mark_waiter(self.host, self.resource, &permit.turn, &self.marker)

    cdef void _leave_queues(self, AppliedRule but) noexcept:
        cdef AppliedRule applied = self.permit.applied_rules
        while applied is not None:
            if applied is not but:
                release_slot(self.host, &applied.queue_slot)
            applied = applied.next

    cdef int _join_waiters(self, uint64_t resource, uint64_t place) except -1:
        cdef Py_ssize_t index
        own_worker_id(self.host)
        self.resource, self.place = resource, place
        self.waiters = self.host.wait_queues.setdefault(resource, [])
        index = len(self.waiters)
        while index and (<Waiter>self.waiters[index - 1]).place > place:
            index -= 1
        self.waiters.insert(index, self)
        return 0

    cdef int _leave_waiters(self) except -1:
        cdef list waiters = self.waiters
        cdef bint was_first = self.is_first
        if waiters is None:
            return 0
        self.waiters = None
        self.permit.turn.age = 0
        release_slot(self.host, &self.marker)
        release_slot(self.host, &self.priority_queue_slot)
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
        self.since = read_clock(permit.store.attachment.clock)
        self.time_left = nanoseconds_left(current_deadline())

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
                allow_delay(&permit.charges[i], self._wait_left(applied) if queued else 0)
                if permit.charges[i].window:
                    enter_window(&permit.charges[i])
            applied = applied.next
        self.result = permit.store.take(permit.charges, permit.size)
        if self.result == NEEDS_REDIS:
            self.script_call = permit.store.script_call(TAKE, permit.charges, permit.size)

    cdef uint64_t _wait_left(self, AppliedRule applied) noexcept:
        cdef uint64_t longest = min(applied.rule.wait, self.time_left)
        return longest - min(self.slept, longest)

    cdef bint _can_try_again(self) noexcept:
        cdef AppliedRule applied = self.permit.applied_rules
        cdef uint64_t longest = 0
        cdef size_t i
        while applied is not None:
            if not applied.is_extra:
                longest = self._wait_left(applied) if applied.queue_slot.cell != NULL else 0
            for i in range(applied.first, applied.last):
                if not (applied.rule.shadow or can_try_again(&self.permit.charges[i], longest)):
                    return False
            applied = applied.next
        return True

    def settle(self):
        """Apply Redis's reply, if any. Return when the tokens are due, or 0 for no wait."""
        cdef Permit permit = self.permit
        cdef AppliedRule applied = permit.applied_rules
        cdef uint64_t delay
        cdef size_t end
        script_call, self.script_call = self.script_call, None
        if script_call is not None:
            self.result = permit.store.settle(script_call, permit.charges, permit.size)
        delay = longest_delay(permit.charges, permit.size)
        self.tries_again = self.result == SHORT and delay and self._can_try_again()
        if self.tries_again:
            self.slept += delay
            return next_try(permit.charges, permit.size)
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
        """Try to take the slots. Return the most nanoseconds to sleep, or 0 once decided."""
        cdef Permit permit = self.permit
        cdef AppliedRule blocker
        cdef uint64_t waited, longest
        cdef bint by_priority
        if not permit.waiting:
            return 0
        waited = read_clock(permit.store.attachment.clock) - self.since
        if self.waiters is not None:
            self._mark(permit.blocker.held, waited)
        if permit.take_slots():
            permit.admit()
        if not permit.waiting:
            return 0
        blocker = permit.blocker
        self._leave_queues(blocker)
        if self.resource != blocker.held.full_resource:
            self._leave_waiters()
        by_priority = blocker.held.waits_by_priority() and self._queue_by_priority(blocker)
        longest = min(blocker.held.longest_wait(&permit.turn, by_priority), self.time_left)
        if waited >= longest or not self._queue(blocker):
            permit.refuse(blocker, blocker.held.refusal())
            return 0
        if self.waiters is None:
            self._join_waiters(blocker.held.full_resource, blocker.held.place)
            self._mark(blocker.held, waited)
        if by_priority and waited < SECOND and self.waiters[0] is self:
            return min(longest - waited, MILLISECOND)  # a freed slot is idle until the next try
        return longest - waited

    def leave(self):
        cdef Permit permit = self.permit
        self._leave_queues(None)
        release_slot(self.host, &self.marker)
        release_slot(self.host, &self.priority_queue_slot)
        if permit.waiting:  # it was cancelled
            permit.needs_finish, permit.deadline = False, None
            if not permit.is_for_view:
                count_request(self.host, WAS_ABANDONED)
            if self.script_call is not None:
                permit.store.abandon(self.script_call)
            permit.undo()
        self._leave_waiters()
