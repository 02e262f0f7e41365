"""A log of the refusals created while an app handles a request, until its response starts.

A framework catches what a view raises, and shows the adapter only a 500. This log tells the adapter
of the refusal behind that 500. It is in a context variable, so each thread, greenlet and task has
its own, and those that inherit a request's context share the request's log.
"""

cimport cython
from cpython.contextvars cimport PyContextVar_Reset, PyContextVar_Set, get_value

from ..base.refusals import CURRENT_REFUSAL_LOG

cdef object CURRENT = CURRENT_REFUSAL_LOG


cdef enum:
    MAX_ERRORS = 8  # each keeps its frames alive


@cython.final
cdef class RefusalLog:
    def note(self, error):
        if not self.is_open:
            return
        if self.errors is None:
            self.errors = [error]
        elif self.errors[-1] is not error:
            self.errors = [*self.errors[1 - MAX_ERRORS:], error]

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        close_refusal_log(self)

    cpdef close(self):
        self.is_open = False
        self.errors = None


cpdef RefusalLog open_refusal_log(bint reuse):
    """Start a log. A WSGI thread may `reuse` its closed one: setting the variable is slow."""
    cdef RefusalLog refusal_log = get_value(CURRENT), outer = refusal_log
    if not reuse or refusal_log is None or refusal_log.is_open:
        refusal_log = RefusalLog.__new__(RefusalLog)
        token = PyContextVar_Set(CURRENT, refusal_log)
        if outer is not None and outer.is_open:
            refusal_log.token = token
    refusal_log.is_open = True
    return refusal_log


cdef int close_refusal_log(RefusalLog refusal_log) except -1:
    """Close a log after the app has returned, and restore the log of any outer adapter."""
    refusal_log.close()
    if refusal_log.token is not None:
        token, refusal_log.token = refusal_log.token, None
        if get_value(CURRENT) is refusal_log:  # a dropped coroutine is closed in another context
            PyContextVar_Reset(CURRENT, token)
    return 0
