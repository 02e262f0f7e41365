"""What an admitted call counts as.

One that ends with no result of its own is judged by the usual time of a success (latency.pxd):

    The call                         Counts as
    is cancelled before it answers   a failure, if it has run TOO_LONG; else neither
    is cancelled after it answered   a failure, if it has stalled for TOO_LONG; else a success
    is abandoned by its reader       a success, if it has answered; else neither

While other calls succeed, no wait is too long that the slowest of them have needed too.

A stream may have no end. So it counts as a success early: at its first answer if it is a probe,
and otherwise if it still flows after HUNG_AFTER. If it then fails, that counts too.
"""

from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, load, load_pair
from .state_machine cimport EPOCH_SHIFT, circuit_of, usual_of
from ..base.clock cimport read_clock
from ..shm.slots cimport release_slot
from .timers cimport stop_timer
from .latency cimport (
    HUNG_AFTER, TO_ANSWER, TO_END, TOO_LONG, learn_slowest, learn_time, since, slowest_time,
    usual_time,
)
from .voting cimport CLOSED, FLAGS_MASK

from ..base.refusals import find_refusal


cdef inline bint _is_running(StateMachine machine, const Call* call) noexcept:
    """False in a forked child too, which must leave the parent's call alone."""
    return call.worker_id != 0 and call.worker_id == machine.host.mapping.worker_id


cdef inline int _count(StateMachine machine, Call* call, Outcome outcome, uint64_t now) except -1:
    """Only the first result of a call counts."""
    if call.is_counted:
        return 0
    call.is_counted = True
    if call.deadline and now >= call.deadline:
        outcome = FAILURE
    try:
        if stop_timer(&call.timer, now) and outcome != NEITHER:
            call.passed_early = outcome == SUCCESS
            machine.apply(call.epoch, outcome == FAILURE, now)
    finally:
        if call.is_probe:
            release_slot(machine.host, &call.probe)
    return 0


cdef inline void _learn_answer(StateMachine machine, const Call* call, uint64_t now) noexcept:
    cdef uint64_t* usual = usual_of(machine)
    cdef uint64_t took = since(call.admitted_at, now)
    cdef bint was_given_up = took >= HUNG_AFTER and (
        call.is_probe or call.timer.cell != NULL and call.timer.cell.tail != call.timer.value.tail)
    if not was_given_up:
        took = since(call.waits_since, now)
    learn_slowest(&machine.slowest, took, usual_time(usual, TO_ANSWER), now)
    learn_time(usual, TO_ANSWER, took, was_given_up)


cdef bint _has_hung(StateMachine machine, const Call* call, uint64_t now) noexcept:
    """Whether a cancellation now is what a time-out outside the call looks like."""
    cdef uint64_t usual = usual_time(usual_of(machine), TO_ANSWER)
    cdef uint64_t to_end = usual_time(usual_of(machine), TO_END)
    cdef uint64_t waited = since(call.waits_since, now)
    cdef uint64_t state = load(&circuit_of(machine).state.head)
    if (waited < slowest_time(&machine.slowest, now) and state & FLAGS_MASK == CLOSED
            and not machine.is_silent(state, now)):
        return False
    if call.has_answered:
        if not to_end and (call.passed_early or not call.should_end):
            return False  # its streams never end, so they may well be quiet
        usual = max(usual, to_end, since(call.admitted_at, call.waits_since))
    return waited >= TOO_LONG * usual


cdef int _fail_after_all(StateMachine machine, const Call* call, uint64_t now) except -1:
    """A probe may have closed the breaker meanwhile."""
    cdef Pair seen
    machine.apply(call.epoch, True, now)
    seen = load_pair(&circuit_of(machine).state)
    if seen.head == (call.epoch + 1) << <int>EPOCH_SHIFT | CLOSED and now < call.deadline:
        machine.trip(seen, now)
    return 0


cdef Outcome judge_error(StateMachine machine, object error) except? NEITHER:
    if isinstance(error, machine.ignored):
        return NEITHER
    if not isinstance(error, Exception):
        return ABANDONED if isinstance(error, GeneratorExit) else CANCELLED
    return FAILURE if find_refusal(error) is None else NEITHER


cdef int note_answer(StateMachine machine, Call* call) except -1:
    """A part of a good answer has come, and more may follow."""
    cdef uint64_t now
    if not _is_running(machine, call):
        return 0
    now = read_clock(machine.attachment.clock)
    if not call.has_answered:
        call.has_answered = True
        _learn_answer(machine, call, now)
        if call.is_probe:
            _count(machine, call, SUCCESS, now)
        elif not call.deadline and not stop_timer(&call.timer, now):
            call.is_counted = True
    elif not call.deadline and since(call.admitted_at, now) >= HUNG_AFTER:
        _count(machine, call, SUCCESS, now)
    call.waits_since = now
    return 0


cdef int note_abandoned(StateMachine machine, Call* call) except -1:
    """Nobody waits for its answer any more, but it runs on, and keeps its slot."""
    cdef uint64_t now
    if _is_running(machine, call):
        now = read_clock(machine.attachment.clock)
        call.is_abandoned = True
        if not call.has_answered and _has_hung(machine, call, now):
            _count(machine, call, FAILURE, now)
    return 0


cdef int finish_call(StateMachine machine, Call* call, Outcome outcome) except -1:
    """Safe to repeat."""
    cdef uint64_t now
    if not _is_running(machine, call):
        return 0
    call.worker_id = 0
    if call.slot.cell != NULL:
        release_slot(machine.host, &call.slot)
    now = read_clock(machine.attachment.clock)
    if outcome == SUCCESS:
        if not call.has_answered:
            _learn_answer(machine, call, now)
        learn_time(usual_of(machine), TO_END, since(call.admitted_at, now), False)
    elif outcome == CANCELLED and _has_hung(machine, call, now):
        outcome = FAILURE
    elif outcome == CANCELLED or outcome == ABANDONED:
        outcome = SUCCESS if call.has_answered else NEITHER
    if call.passed_early and outcome == FAILURE:
        return _fail_after_all(machine, call, now)
    return _count(machine, call, outcome, now)
