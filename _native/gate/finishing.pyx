"""Tells the rules of an admitted request how it goes, and how it has ended."""

from .applied cimport release_all

from ..base.refusals import Refused

# Keys in the environ or scope.
# True if a failure is not the route's fault, so that its breaker ignores it.
EXCUSED = "pyguard.excused"
# The exception that a framework has turned into its own 500.
RAISED = "pyguard.raised"


cdef int tell_all(AppliedRule applied, CallEvent event) except -1:
    """Pass an event to each route breaker that the request has entered."""
    while applied is not None:
        if applied.held is not None and applied.held.call.worker_id:
            event(applied.rule.breaker, &applied.held.call)
        applied = applied.next
    return 0


cdef int finish_all(
    AppliedRule first, Store store, Charge** charges, raw, int status, error, bint complete,
    bint is_late
) except -1:
    """Record the outcome in the breakers, refund under `charge_when`, and release the slots.

    `charges` points to the permit's pointer, since a merge may move them while a callable runs.
    """
    cdef AppliedRule applied = first
    if isinstance(error, Exception) and not status:
        status = error.status if isinstance(error, Refused) else 500
    elif error is None and status >= 500:
        error = raw.pop(RAISED, None)
    try:
        while applied is not None:
            if applied.held is not None and applied.held.call.worker_id:
                applied.held.judge(status, error, complete, raw.get(EXCUSED), is_late)
            if (status and applied.rule.charge_when is not None
                    and not applied.rule.charge_when(status)):
                store.refund(charges[0] + applied.first, applied.last - applied.first)
            applied = applied.next
    finally:
        release_all(first)
    return 0
