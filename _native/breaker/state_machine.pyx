"""The breaker's state machine.

    From       When                                          To
    closed     its results cross the threshold (window.pxd)  open
    open       `recovery` has passed                         half-open
    half-open  a probe fails, or is overdue                  open
    half-open  `successes` probes have succeeded             closed
    closed     a probe that answered fails in its deadline   open
    closed     a quorum of hosts votes (voting.pxd)          open, following
    following  the quorum is gone                            half-open
    unforced   `reset`                                       closed
    any        an operator forces it                         open or closed, forced
    forced     the override ends                             closed

The state is one pair,  epoch:32 successes:27 flags:5 | the end of `recovery`,  so one swap makes a
transition and only its winner reports it. Every transition starts a new epoch. A result counts
only in the epoch that admitted its call, and each epoch has its own probe slots.
Under `max_recovery`, each failed probe doubles the time open.
outcomes.pyx says what each call counts as.
"""

from libc.stdint cimport uint32_t
from libc.string cimport memset

from ..base.atomics cimport add, load, load_pair, store, swap_pair
from ..base.clock cimport MILLISECOND, SECOND, read_clock
from ..shm.host cimport refresh, own_worker_id
from ..shm.layout cimport (
    CLOSED, EPOCH_SHIFT, FAILED, FLAGS_MASK, FOLLOWING, FORCED, HALF_OPEN, OPEN, SLICES, STATE_MASK,
    TIMER_CELLS, TRANSITIONS, WORKER_ID_MASK, History, keep_file,
)
from ..shm.records cimport count, index_of, tally
from ..base.siphash cimport rehash
from ..shm.slots cimport release_slot, slots_in_use, take_slot
from .timers cimport OPEN_ENDED, start_timer, timer_label
from .latency cimport HUNG_AFTER, TO_ANSWER, TOO_LONG, since, average_latency
from .voting cimport STAY, VOTE_LIFE, after_failure, next_state, read_fleet
from .window cimport HISTORY_MS, Judged, Minutes, has_succeeded_since, should_open

from ..base.refusals import breaker_open, overloaded


cdef enum:
    ONE_SUCCESS = 32

cdef uint64_t SILENT_AFTER = 10 * SECOND  # with no success
cdef uint64_t SWEEP_EVERY = SECOND
cdef uint64_t LONGEST = 30 * 86400 * SECOND
MAX_DURATION = LONGEST


cdef inline uint64_t* _failed_probes(StateMachine machine) noexcept:
    return &machine.host.extension.failed_probes[index_of(machine._record)]


cdef dict _why(StateMachine machine, uint64_t flags, dict counts):
    """Why the breaker has moved to these flags. `counts` are the results that opened it, if any."""
    if flags & FORCED:
        return {"reason": "forced"}
    if flags & STATE_MASK != OPEN:
        return {}
    if flags & FOLLOWING:
        return {"reason": "following", "votes": machine.fleet().votes}
    return {"reason": "probe"} if counts is None else {"reason": "failures", **counts}


cdef class StateMachine:
    """The compiled part of ``Breaker``."""

    def __init__(self, Record record not None):
        self._record = record
        self.attachment = record.attachment
        self.host = record.host

    def _configure(self, settings, on_transition):
        """`on_transition(old, new, why)` is called for each change that this process makes."""
        self.on_transition = on_transition
        self.threshold.failure_rate = settings.failure_rate
        self.threshold.min_calls = settings.min_calls
        self.threshold.consecutive = settings.consecutive_failures or 0
        self.threshold.slice_ms = max(1, settings.window // (SLICES * MILLISECOND))
        self.recovery = settings.recovery
        self.max_recovery = max(settings.max_recovery or 0, settings.recovery)
        self.probes = settings.probes
        self.successes = settings.successes
        self.slow = settings.slow or 0
        self.concurrency = settings.concurrency or 0
        self.quorum = settings.quorum or 0
        self.ignored = tuple([each for each in settings.ignore if isinstance(each, type)])
        self.ignore_predicates = tuple([its for its in settings.ignore if its not in self.ignored])
        self._fallback = settings.fallback

    def _override(self, bint is_open, uint64_t until, uint64_t config_version):
        """Force the state until `until`, as set by this version of the host's live config."""
        self.config_version = config_version
        self.forced = FORCED | (OPEN if is_open else CLOSED)
        self.forced_until = until

    def _reset(self):
        cdef uint64_t now = 0
        cdef Pair seen
        while self.attachment.enabled:
            seen = self.current_state(&now)
            if seen.head & FORCED:
                return
            store(&circuit_of(self).overruled, load(&circuit_of(self).votes))
            if self.move(seen, CLOSED, now):
                return

    @property
    def _first_sync(self):
        return self.attachment.first_sync

    @property
    def _state(self):
        cdef uint64_t now = 0
        return self.current_state(&now).head & STATE_MASK if self.attachment.enabled else CLOSED

    cdef Fleet fleet(self) noexcept:
        return read_fleet(self.host.memory, circuit_of(self), self.quorum)

    cdef uint64_t recovery_after(self, uint64_t state) noexcept:
        """Return how long it will stay open, if it opens from this state."""
        cdef uint64_t length = self.recovery
        if state & STATE_MASK == HALF_OPEN:
            for _ in range(min(load(_failed_probes(self)), <uint64_t>64) + 1):
                length = min(2 * length, self.max_recovery)
        return length

    cdef bint move(self, Pair seen, uint64_t flags, uint64_t now, dict counts=None) except -1:
        cdef uint64_t epoch = (seen.head >> EPOCH_SHIFT) + 1
        cdef uint64_t old = seen.head & STATE_MASK, new = flags & STATE_MASK
        cdef uint64_t until = now + self.recovery_after(seen.head) if new == OPEN else 0
        if not swap_pair(&circuit_of(self).state, seen, epoch << EPOCH_SHIFT | flags, until):
            return False
        if new == OPEN:
            store(_failed_probes(self), load(_failed_probes(self)) + 1 if old == HALF_OPEN else 0)
        keep_file(self.host.memory, until)
        add(&self.host.memory.control.changes, 1)
        if old != new and old <= HALF_OPEN:
            tally(self._record, TRANSITIONS + new)
            self.on_transition(old, new, _why(self, flags, counts))
        return True

    cdef bint trip(self, Pair seen, uint64_t now, dict counts=None) except -1:
        """Open because of this host's own failures, and renew its vote."""
        store(&circuit_of(self).vote_until, now + VOTE_LIFE * self.recovery_after(seen.head))
        return self.move(seen, after_failure(seen.head), now, counts)

    cdef int apply(self, uint64_t epoch, bint failed, uint64_t now) except -1:
        cdef Circuit* circuit = circuit_of(self)
        cdef Pair seen = load_pair(&circuit.state)
        cdef bint opens = failed
        cdef Minutes minutes
        cdef Judged judged
        cdef dict counts = None
        if failed:
            count(self._record, FAILED)
            keep_file(self.host.memory, now + HISTORY_MS * MILLISECOND)
        if seen.head & FORCED:
            return 0
        if seen.head >> EPOCH_SHIFT == epoch and seen.head & STATE_MASK == CLOSED:
            minutes.slices = self.host.extension.minutes[index_of(self._record)]
            minutes.salt = self._record.digest >> 1
            opens = should_open(&circuit.history, minutes, &self.threshold, epoch, failed,
                                failed and self.fleet().votes > 0, now // MILLISECOND, &judged)
            if not opens:
                return 0
            counts = {"failures": judged.failures, "calls": judged.calls}
        while seen.head >> EPOCH_SHIFT == epoch:
            if opens:
                self.trip(seen, now, counts)
            elif <uint32_t>seen.head // ONE_SUCCESS + 1 >= self.successes:
                store(&circuit.overruled, load(&circuit.votes))
                self.move(seen, CLOSED, now)
            elif swap_pair(&circuit.state, seen, seen.head + ONE_SUCCESS, seen.tail):
                break
            seen = load_pair(&circuit_of(self).state)
        return 0

    cdef uint64_t hang_timeout(self) noexcept:
        """Return how long a call may go without an answer before it counts as hung."""
        return max(HUNG_AFTER, TOO_LONG * average_latency(latencies_of(self), TO_ANSWER))

    cdef bint is_silent(self, uint64_t state, uint64_t now) noexcept:
        """Whether the breaker is closed and has seen no success for SILENT_AFTER."""
        return state & FLAGS_MASK == CLOSED and not has_succeeded_since(
            &circuit_of(self).history, &self.threshold, state >> EPOCH_SHIFT,
            since(SILENT_AFTER, now) // MILLISECOND)

    cdef bint has_only_declined(self, uint64_t epoch, uint64_t now) noexcept:
        """Note a declined call. Return whether a whole window has passed with no success.

        That counts from the last success. If this epoch has had none, it counts from its first
        declined call: a breaker that is new, or has been open, has had no chance of one.
        """
        cdef uint64_t* first = &self.host.extension.declined_since[index_of(self._record)]
        cdef uint64_t window = self.threshold.slice_ms * SLICES, ms = now // MILLISECOND
        cdef uint64_t mark = (epoch ^ self._record.digest >> 1) & 0xFFFF
        cdef History* history = &circuit_of(self).history
        if load(first) & 0xFFFF != mark or load(first) == 0 or load(first) >> 16 > ms:
            store(first, ms << 16 | mark)
        if has_succeeded_since(history, &self.threshold, epoch, since(window, ms)):
            return False
        return since(load(first) >> 16, ms) >= window or has_succeeded_since(
            history, &self.threshold, epoch, 0)

    cdef uint64_t tolerated_failures(self) noexcept:
        """Return a number of failures too small to open the breaker, but at least 1."""
        if self.threshold.consecutive:
            return max(self.threshold.consecutive // 2, <uint64_t>1)
        return max(<uint64_t>(min(self.threshold.failure_rate, 0.5) * self.threshold.min_calls),
                   <uint64_t>1)

    cdef int fail_lost_calls(self, uint64_t state, uint64_t now) except -1:
        """Count hung calls and those of dead workers as failures, and clear their timers."""
        cdef uint64_t soonest = now + min(self.slow or SWEEP_EVERY, SWEEP_EVERY)
        cdef uint64_t epoch = state >> EPOCH_SHIFT, label, worker_id, average, waited
        cdef bint is_silent, is_open_ended, has_failed
        cdef Pair* cell
        cdef Pair timer
        cdef size_t i
        if now < load(&circuit_of(self).next_check) <= soonest + MILLISECOND:
            return 0
        label = timer_label(index_of(self._record), epoch) | OPEN_ENDED
        average = average_latency(latencies_of(self), TO_ANSWER)
        is_silent = self.is_silent(state, now)
        # One hung call gets its worker killed, along with its other calls, so each worker counts
        # once. Workers found dead together may be a deploy, so only a second round can open it.
        killed = set()
        for i in range(TIMER_CELLS):
            cell = &self.host.memory.timers[i]
            if cell.head == 0:
                continue
            timer = load_pair(cell)
            worker_id = timer.head & WORKER_ID_MASK
            if timer.head == 0 or timer.head >> 20 | OPEN_ENDED != label:
                # Another breaker's or epoch's timer. Clear it if it is stale or corrupt.
                if not since(HISTORY_MS * MILLISECOND, now) <= timer.tail <= now + LONGEST:
                    if not self.host.is_alive(worker_id):
                        swap_pair(cell, timer, 0, 0)
                continue
            is_open_ended = timer.head >> 20 == label
            waited = since(timer.tail if is_open_ended else since(self.slow, timer.tail), now)
            if not self.host.is_alive(worker_id):
                has_failed = (is_silent and waited >= TOO_LONG * average and worker_id not in killed
                              and <uint64_t>len(killed) < self.tolerated_failures())
                if has_failed:
                    killed.add(worker_id)
            elif is_open_ended:
                has_failed = (is_silent and average != 0 and not timer.tail & 1
                              and waited >= self.hang_timeout())
                if not has_failed:
                    continue
            elif timer.tail <= now:
                has_failed = True
            else:
                soonest = min(soonest, timer.tail)
                continue
            if swap_pair(cell, timer, 0, 0) and has_failed:
                self.apply(epoch, True, now)
        store(&circuit_of(self).next_check, max(soonest, now + MILLISECOND))
        return 0

    cdef Pair current_state(self, uint64_t* clock) except *:
        """Make any transition that time, votes or an override require, and return the state.

        The current time is written to `clock`.
        """
        cdef Circuit* circuit
        cdef Pair seen
        cdef uint64_t now, flags, forced
        refresh(self.attachment)
        circuit = circuit_of(self)
        seen = load_pair(&circuit.state)
        now = clock[0] = read_clock(self.attachment.clock)
        if not (seen.head & FLAGS_MASK or self.slow or self.forced_until or circuit.votes):
            if now < circuit.next_check <= now + SWEEP_EVERY:
                return seen
        forced = self.forced if now < self.forced_until else 0
        if self.config_version != load(&self.host.memory.control.config_version):
            # Another thread is still applying a new live config: keep what other workers have set.
            forced = seen.head & FLAGS_MASK if seen.head & FORCED else 0
        flags = next_state(
            seen.head & FLAGS_MASK, not now < seen.tail <= now + LONGEST, self.fleet(), forced)
        if flags != STAY:
            if seen.head & FORCED:  # an override cancels the votes cast so far
                store(&circuit.overruled, load(&circuit.votes))
            self.move(seen, flags, now)
        elif seen.head & STATE_MASK != OPEN:
            self.fail_lost_calls(seen.head, now)
        clock[0] = read_clock(self.attachment.clock)  # `on_change` may have taken a while
        return load_pair(&circuit_of(self).state)

    cdef bint is_open(self) except -1:
        """Whether `admit` would return IS_OPEN. It takes no slot."""
        cdef uint64_t now = 0
        cdef Pair seen = self.current_state(&now)
        cdef uint64_t probes = rehash(self._record.digest, seen.head >> EPOCH_SHIFT)
        if seen.head & STATE_MASK == HALF_OPEN:
            return slots_in_use(self.host, probes) >= self.probes
        return seen.head & STATE_MASK == OPEN

    cdef int admit(self, Call* call, bint may_run_long) except -1:
        """Start a call and return a Verdict. An admitted call must be finished: see outcomes.pyx.

        A call that `may_run_long` never counts as hung while it runs, unless it has a deadline.
        """
        cdef uint64_t allowed = self.slow, now = 0, state, label, time
        memset(call, 0, sizeof(Call))
        if not self.attachment.enabled:
            return ADMITTED
        state = self.current_state(&now).head
        call.epoch = state >> EPOCH_SHIFT
        if state & STATE_MASK == OPEN:
            return IS_OPEN
        if state & STATE_MASK == HALF_OPEN:
            allowed = self.slow or self.hang_timeout()
            call.is_probe = True
            if not take_slot(
                    self.host, rehash(self._record.digest, call.epoch), self.probes, &call.probe):
                return IS_OPEN
            # A probe that failed just now has left its slot free, in an epoch that is over.
            if load(&circuit_of(self).state.head) >> EPOCH_SHIFT != call.epoch:
                release_slot(self.host, &call.probe)
                return self.admit(call, may_run_long)
        if self.concurrency and not take_slot(
                self.host, self._record.digest, self.concurrency, &call.slot):
            release_slot(self.host, &call.probe)
            return IS_FULL
        call.admitted_at = call.waits_since = now
        label = timer_label(index_of(self._record), call.epoch)
        if allowed:
            time = call.deadline = now + allowed
        else:
            label, time = label | OPEN_ENDED, now >> 1 << 1 | may_run_long
        self._admitted += 1
        start_timer(self.host, &call.timer, label, time, self._admitted)
        call.worker_id = own_worker_id(self.host)
        return ADMITTED

    cdef object refusal(self, int verdict):
        cdef Pair seen = load_pair(&circuit_of(self).state)
        cdef uint64_t now = read_clock(self.attachment.clock), until = seen.tail
        if verdict == IS_FULL:
            return overloaded(self._record.name)
        if seen.head & FORCED:  # it may be released at any time
            until = min(self.forced_until, now + self.recovery)
        return breaker_open(self._record.name, (until - min(until, now)) / 1e9)
