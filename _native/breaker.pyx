"""The breaker's state machine.

    From       When                                          To
    closed     its results cross the threshold (window.pxd)  open
    open       `recovery` has passed                         half-open
    half-open  a probe fails, or is overdue                  open
    half-open  `successes` probes have succeeded             closed
    closed     a quorum of hosts votes (voting.pxd)          open, following
    following  the quorum is gone                            half-open
    any        an operator forces it                         open or closed, forced
    forced     the override ends                             closed

The state is one pair,  epoch:32 successes:27 flags:5 | the end of `recovery`,  so one swap makes a
transition and its winner alone announces it. Every transition starts a new epoch. A result counts
only in the epoch that admitted its call, and each epoch has its own probe slots.
"""

from libc.stdint cimport uint32_t
from libc.string cimport memset

from .atomics cimport add, load, load_pair, store, swap_pair
from .clock cimport MILLISECOND, SECOND, read_clock
from .host cimport heed, own_ticket
from .layout cimport FAILED, SLICES, TICKET_MASK, TIMER_CELLS, TRANSITIONS, Circuit, keep_file
from .records cimport count, index_of, tally
from .siphash cimport vary
from .slots cimport release_slot, slots_in_use, take_slot
from .timers cimport start_timer, stop_timer, timer_label
from .voting cimport (
    CLOSED, FLAGS_MASK, FORCED, HALF_OPEN, OPEN, STATE_MASK, STAY, VOTE_LIFE, after_failure,
    next_state, read_fleet,
)
from .window cimport STRETCH_MS, should_open

from .refusals import Refused, breaker_open, overloaded


cdef enum:
    ONE_SUCCESS = 32
    EPOCH_SHIFT = 32

cdef uint64_t PROBE_DEADLINE = 30 * SECOND
cdef uint64_t LONGEST = 30 * 86400 * SECOND
MAX_DURATION = LONGEST


cdef inline Circuit* _circuit(Machine machine) noexcept:
    return &machine.host.memory.circuits[index_of(machine._record)]


cdef class Machine:
    """The compiled part of ``Breaker``."""

    def __init__(self, Record record not None):
        self._record = record
        self.attachment = record.attachment
        self.host = record.host

    def _configure(self, settings):
        self.threshold.failure_rate = settings.failure_rate
        self.threshold.min_calls = settings.min_calls
        self.threshold.slice_ms = max(1, settings.window // (SLICES * MILLISECOND))
        self.recovery = settings.recovery
        self.probes = settings.probes
        self.successes = settings.successes
        self.slow = settings.slow or 0
        self.concurrency = settings.concurrency or 0
        self.quorum = settings.quorum or 0
        self.ignored = (Refused, *settings.ignore)
        self._fallback = settings.fallback

    def _override(self, bint is_open, uint64_t until, uint64_t orders):
        """Hold it open or closed until then, as this version of the host's orders says."""
        self.orders = orders
        self.forced = FORCED | (OPEN if is_open else CLOSED)
        self.forced_until = until

    def _changed(self, old, new):
        """Told of each transition that this process makes."""

    @property
    def _state(self):
        return self.refresh().head & STATE_MASK if self.attachment.enabled else CLOSED

    cdef Fleet fleet(self) noexcept:
        return read_fleet(self.host.memory, _circuit(self), self.quorum)

    cdef bint move(self, Pair seen, uint64_t flags, uint64_t now) except -1:
        cdef uint64_t epoch = (seen.head >> EPOCH_SHIFT) + 1
        cdef uint64_t old = seen.head & STATE_MASK, new = flags & STATE_MASK
        cdef uint64_t until = now + self.recovery if new == OPEN else 0
        if not swap_pair(&_circuit(self).state, seen, epoch << EPOCH_SHIFT | flags, until):
            return False
        keep_file(self.host.memory, until)
        add(&self.host.memory.board.news, 1)
        if old != new and old <= HALF_OPEN:
            tally(self._record, TRANSITIONS + new)
            self._changed(old, new)
        return True

    cdef int apply(self, uint64_t epoch, bint failed, uint64_t now) except -1:
        cdef Circuit* circuit = _circuit(self)
        cdef Pair seen = load_pair(&circuit.state)
        cdef bint opens = failed
        if failed:
            count(self._record, FAILED)
            keep_file(self.host.memory, now + STRETCH_MS * MILLISECOND)
        if seen.head & FORCED:
            return 0
        if seen.head >> EPOCH_SHIFT == epoch and seen.head & STATE_MASK == CLOSED:
            opens = should_open(&circuit.history, &self.threshold, epoch, failed,
                                failed and self.fleet().votes > 0, now // MILLISECOND)
            if not opens:
                return 0
        while seen.head >> EPOCH_SHIFT == epoch:
            if opens:
                store(&circuit.vote_until, now + VOTE_LIFE * self.recovery)
                self.move(seen, after_failure(seen.head), now)
            elif <uint32_t>seen.head // ONE_SUCCESS + 1 >= self.successes:
                store(&circuit.overruled, load(&circuit.votes))
                self.move(seen, CLOSED, now)
            elif swap_pair(&circuit.state, seen, seen.head + ONE_SUCCESS, seen.tail):
                break
            seen = load_pair(&_circuit(self).state)
        return 0

    cdef int fail_overdue(self, uint64_t epoch, uint64_t now) except -1:
        cdef uint64_t allowed = self.slow or PROBE_DEADLINE
        cdef uint64_t soonest = now + allowed  # no call that starts later is due before this
        cdef uint64_t label = timer_label(index_of(self._record), epoch)
        cdef uint64_t planned = load(&_circuit(self).next_check)
        cdef Pair* cell
        cdef Pair timer
        cdef size_t i
        if now < planned <= soonest + MILLISECOND:
            return 0
        for i in range(TIMER_CELLS):
            cell = &self.host.memory.timers[i]
            if cell.head >> 20 != label:
                continue
            timer = load_pair(cell)
            if timer.head == 0 or timer.head >> 20 != label:
                continue
            if timer.tail > now:
                soonest = min(soonest, timer.tail)
            elif swap_pair(cell, timer, 0, 0) and self.host.is_alive(timer.head & TICKET_MASK):
                self.apply(epoch, True, now)
        store(&_circuit(self).next_check, max(soonest, now + MILLISECOND))
        return 0

    cdef Pair refresh(self) except *:
        """The state, after any transition that time, the fleet or an operator has brought."""
        cdef Circuit* circuit
        cdef Pair seen
        cdef uint64_t now, flags, forced
        heed(self.attachment)
        circuit = _circuit(self)
        seen = load_pair(&circuit.state)
        if not (seen.head & FLAGS_MASK or self.slow or self.forced_until or circuit.votes):
            return seen
        now = read_clock(self.attachment.clock)
        forced = self.forced if now < self.forced_until else 0
        if self.orders != load(&self.host.memory.board.orders):
            # Another thread is still reading the new ones: leave what other workers have done.
            forced = seen.head & FLAGS_MASK if seen.head & FORCED else 0
        flags = next_state(
            seen.head & FLAGS_MASK, not now < seen.tail <= now + LONGEST, self.fleet(), forced)
        if flags != STAY:
            if seen.head & FORCED:  # the operator has had the last word on these votes
                store(&circuit.overruled, load(&circuit.votes))
            self.move(seen, flags, now)
        elif seen.head & STATE_MASK == HALF_OPEN or self.slow and seen.head & STATE_MASK == CLOSED:
            self.fail_overdue(seen.head >> EPOCH_SHIFT, now)
        return load_pair(&_circuit(self).state)

    cdef bint is_open(self) except -1:
        """Whether `admit` would say IS_OPEN, taking nothing."""
        cdef Pair seen = self.refresh()
        cdef uint64_t probes = vary(self._record.digest, seen.head >> EPOCH_SHIFT)
        if seen.head & STATE_MASK == HALF_OPEN:
            return slots_in_use(self.host, probes) >= self.probes
        return seen.head & STATE_MASK == OPEN

    cdef int admit(self, Call* call) except -1:
        """Return a Verdict. An admitted call must be finished."""
        cdef uint64_t allowed = self.slow, state
        memset(call, 0, sizeof(Call))
        if not self.attachment.enabled:
            return ADMITTED
        state = self.refresh().head
        call.epoch = state >> EPOCH_SHIFT
        if state & STATE_MASK == OPEN:
            return IS_OPEN
        if state & STATE_MASK == HALF_OPEN:
            allowed = self.slow or PROBE_DEADLINE
            if not take_slot(
                    self.host, vary(self._record.digest, call.epoch), self.probes, &call.probe):
                return IS_OPEN
            # A probe that failed just now has left its slot free, in an epoch that is over.
            if load(&_circuit(self).state.head) >> EPOCH_SHIFT != call.epoch:
                release_slot(self.host, &call.probe)
                return self.admit(call)
        if self.concurrency and not take_slot(
                self.host, self._record.digest, self.concurrency, &call.slot):
            release_slot(self.host, &call.probe)
            return IS_FULL
        if allowed:
            call.deadline = read_clock(self.attachment.clock) + allowed
            start_timer(self.host, &call.timer,
                        timer_label(index_of(self._record), call.epoch), call.deadline)
        call.ticket = own_ticket(self.host)
        return ADMITTED

    cdef int finish(self, Call* call, Outcome outcome) except -1:
        """Safe to repeat; and in a forked child it leaves the parent's call alone."""
        cdef uint64_t now
        if call.ticket == 0 or call.ticket != self.host.mapping.ticket:
            return 0
        call.ticket = 0
        release_slot(self.host, &call.slot)
        now = read_clock(self.attachment.clock)
        if call.deadline and now >= call.deadline:
            outcome = FAILURE
        try:
            if stop_timer(&call.timer) and outcome != NEITHER:
                self.apply(call.epoch, outcome == FAILURE, now)
        finally:
            release_slot(self.host, &call.probe)
        return 0

    cdef Outcome judge(self, object error) except? NEITHER:
        if isinstance(error, Exception) and not isinstance(error, self.ignored):
            return FAILURE
        return NEITHER

    cdef object refusal(self, int verdict):
        cdef Pair seen = load_pair(&_circuit(self).state)
        cdef uint64_t now = read_clock(self.attachment.clock), until = seen.tail
        if verdict == IS_FULL:
            return overloaded(self._record.name)
        if seen.head & FORCED:  # it may be released at any time
            until = min(self.forced_until, now + self.recovery)
        return breaker_open(self._record.name, (until - min(until, now)) / 1e9)
