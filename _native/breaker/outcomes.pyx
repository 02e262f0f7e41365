"""Decides whether an admitted call counts as a success, a failure or neither.

A call that ends with no result of its own is judged by the average latency (latency.pxd):

    The call                         Counts as
    is cancelled before it answers   a failure, if it has run TOO_LONG; else neither
    is cancelled after it answered   a failure, if it has stalled for TOO_LONG; else a success
    is cut short by a deadline       as if cancelled, once a call has succeeded; else neither
    is declined by the dependency    a failure, after a whole window with no success; else neither
    is abandoned by its reader       a success, if it has answered; else neither

A call that a deadline cuts short within SHORTEST_HANG is never a failure.
While other calls succeed, a wait shorter than the slowest of them never counts as too long.

A stream may have no end. So it counts as a success early: at its first answer if it is a probe,
and otherwise if it still flows after HUNG_AFTER. If it then fails, that counts too.
"""

from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, load, load_pair
from .state_machine cimport circuit_of, latencies_of
from ..base.clock cimport MILLISECOND, read_clock
from ..base.deadlines cimport current_deadline, is_due
from ..shm.layout cimport CLOSED, EPOCH_SHIFT, FLAGS_MASK
from ..shm.slots cimport release_slot
from .timers cimport stop_timer
from .latency cimport (
    HUNG_AFTER, TO_ANSWER, TO_END, TOO_LONG, record_slowest, record_latency, since, slowest_time,
    average_latency,
)

from ..base.refusals import find_refusal

# A call that is cut short loses its connection, so the next must connect, which may take many times
# the usual latency. Any client could start that cycle, by the deadline that it chooses.
cdef uint64_t SHORTEST_HANG = 100 * MILLISECOND


cdef inline bint _is_running(StateMachine machine, const Call* call) noexcept:
    """Whether the call is in flight in this process. A forked child ignores its parent's calls."""
    return call.worker_id != 0 and call.worker_id == machine.host.mapping.worker_id


cdef inline int _count(StateMachine machine, Call* call, Outcome outcome, uint64_t now) except -1:
    """Record the call's outcome, unless one has been recorded already."""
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


cdef inline void _time_first_answer(StateMachine machine, const Call* call, uint64_t now) noexcept:
    cdef uint64_t* average = latencies_of(machine)
    cdef uint64_t took = since(call.admitted_at, now)
    cdef bint was_overdue = took >= HUNG_AFTER and (
        call.is_probe or call.timer.cell != NULL and call.timer.cell.tail != call.timer.value.tail)
    if not was_overdue:
        took = since(call.waits_since, now)
    record_slowest(&machine.slowest, took, average_latency(average, TO_ANSWER), now)
    record_latency(average, TO_ANSWER, took, was_overdue)


cdef bint _has_hung(StateMachine machine, const Call* call, uint64_t now) noexcept:
    """Whether the call has waited so long that its cancellation is probably a time-out."""
    cdef uint64_t average = average_latency(latencies_of(machine), TO_ANSWER)
    cdef uint64_t to_end = average_latency(latencies_of(machine), TO_END)
    cdef uint64_t waited = since(call.waits_since, now)
    cdef uint64_t state = load(&circuit_of(machine).state.head)
    if (waited < slowest_time(&machine.slowest, now) and state & FLAGS_MASK == CLOSED
            and not machine.is_silent(state, now)):
        return False
    if call.has_answered:
        if not to_end and (call.passed_early or not call.should_end):
            return False  # its streams never end, so they may well be quiet
        average = max(average, to_end, since(call.admitted_at, call.waits_since))
    return waited >= TOO_LONG * average


cdef int _count_late_failure(StateMachine machine, const Call* call, uint64_t now) except -1:
    """Count the failure of a stream that had counted as a success, and undo any close it caused."""
    cdef Pair seen
    machine.apply(call.epoch, True, now)
    seen = load_pair(&circuit_of(machine).state)
    if seen.head == (call.epoch + 1) << <int>EPOCH_SHIFT | CLOSED and now < call.deadline:
        machine.trip(seen, now)
    return 0


cdef Outcome judge_error(StateMachine machine, object error) except? NEITHER:
    if isinstance(error, machine.ignored):
        return NEITHER
    if isinstance(error, GeneratorExit):
        return ABANDONED
    if isinstance(error, Exception):
        if find_refusal(error) is not None:
            return NEITHER
        for predicate in machine.ignore_predicates:
            if predicate(error):
                return NEITHER
    if is_due(current_deadline()):  # each library has its own error for a time-out
        return CUT_SHORT
    return FAILURE if isinstance(error, Exception) else CANCELLED


cdef int note_upload(StateMachine machine, Call* call) except -1:
    """Note that a request's body has arrived. The time until now was the client's."""
    if _is_running(machine, call) and not call.has_answered:
        call.waits_since = read_clock(machine.attachment.clock)
    return 0


cdef int note_answer(StateMachine machine, Call* call) except -1:
    """Note that a part of a successful answer has arrived. More may follow."""
    cdef uint64_t now
    if not _is_running(machine, call):
        return 0
    now = read_clock(machine.attachment.clock)
    if not call.has_answered:
        call.has_answered = True
        _time_first_answer(machine, call, now)
        if call.is_probe:
            _count(machine, call, SUCCESS, now)
        elif not call.deadline and not stop_timer(&call.timer, now):
            call.is_counted = True
    elif not call.deadline and since(call.admitted_at, now) >= HUNG_AFTER:
        _count(machine, call, SUCCESS, now)
    call.waits_since = now
    return 0


cdef int note_abandoned(StateMachine machine, Call* call) except -1:
    """Note that the caller has gone. The call runs on, and keeps its slot."""
    cdef uint64_t now
    if _is_running(machine, call):
        now = read_clock(machine.attachment.clock)
        call.is_abandoned = True
        if not call.has_answered and _has_hung(machine, call, now):
            _count(machine, call, FAILURE, now)
    return 0


cdef int finish_call(StateMachine machine, Call* call, Outcome outcome) except -1:
    """End the call: release its slots and record its outcome. Safe to repeat."""
    cdef uint64_t now
    if not _is_running(machine, call):
        return 0
    call.worker_id = 0
    if call.slot.cell != NULL:
        release_slot(machine.host, &call.slot)
    now = read_clock(machine.attachment.clock)
    if outcome == CUT_SHORT:
        outcome = CANCELLED if since(call.waits_since, now) >= SHORTEST_HANG and average_latency(
            latencies_of(machine), TO_ANSWER) else NEITHER
    elif outcome == DECLINED:
        outcome = FAILURE if machine.has_only_declined(call.epoch, now) else NEITHER
    if outcome == SUCCESS:
        if not call.has_answered:
            _time_first_answer(machine, call, now)
        record_latency(latencies_of(machine), TO_END, since(call.admitted_at, now), False)
    elif outcome == CANCELLED and _has_hung(machine, call, now):
        outcome = FAILURE
    elif outcome == CANCELLED or outcome == ABANDONED:
        outcome = SUCCESS if call.has_answered else NEITHER
    if call.passed_early and outcome == FAILURE:
        return _count_late_failure(machine, call, now)
    return _count(machine, call, outcome, now)
