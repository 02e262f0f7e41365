"""The refusals that are made while an app works on a request, until its response begins.

A framework catches what a view raises, and shows an adapter only its 500. This list is how the
adapter learns of the refusal behind that. It is in a context variable, so threads, greenlets and
tasks each have their own, and those that a request starts with its context share the request's.
"""

cimport cython
from cpython.contextvars cimport PyContextVar_Reset, PyContextVar_Set, get_value

from ..base.refusals import CURRENT_REFUSAL_LOG

cdef object CURRENT = CURRENT_REFUSAL_LOG


cdef enum:
    MOST_ERRORS = 8  # each keeps its frames alive


@cython.final
cdef class RefusalLog:
    def note(self, error):
        if not self.is_open:
            return
        if self.errors is None:
            self.errors = [error]
        elif self.errors[-1] is not error:
            self.errors = [*self.errors[1 - MOST_ERRORS:], error]

    cpdef close(self):
        self.is_open = False
        self.errors = None


cdef RefusalLog open_refusal_log(bint reuse):
    """Setting the variable is slow, so a thread that serves one request at a time may `reuse`."""
    cdef RefusalLog refusal_log = get_value(CURRENT), outer = refusal_log
    if not reuse or refusal_log is None or refusal_log.is_open:
        refusal_log = RefusalLog.__new__(RefusalLog)
        token = PyContextVar_Set(CURRENT, refusal_log)
        if outer is not None and outer.is_open:
            refusal_log.token = token
    refusal_log.is_open = True
    return refusal_log


cdef int leave(RefusalLog refusal_log) except -1:
    """The app has returned."""
    refusal_log.close()
    if refusal_log.token is not None:
        token, refusal_log.token = refusal_log.token, None
        if get_value(CURRENT) is refusal_log:  # a dropped coroutine is closed in another context
            PyContextVar_Reset(CURRENT, token)
    return 0
