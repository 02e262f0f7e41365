"""The refusals that are made while an app works on a request, until its response begins.

A framework catches what a view raises, and shows an adapter only its 500. This list is how the
adapter learns of the refusal behind that. It is in a context variable, so threads, greenlets and
tasks each have their own, and those that a request starts with its context share the request's.
"""

cimport cython
from cpython.contextvars cimport PyContextVar_Reset, PyContextVar_Set, get_value

from ..base.refusals import RAISED_IN_REQUEST

cdef object CURRENT = RAISED_IN_REQUEST


cdef enum:
    MOST_ERRORS = 8  # each keeps its frames alive


@cython.final
cdef class Raised:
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


cdef Raised open_raised(bint reuse):
    """Setting the variable is slow, so a thread that serves one request at a time may `reuse`."""
    cdef Raised raised = get_value(CURRENT), outer = raised
    if not reuse or raised is None or raised.is_open:
        raised = Raised.__new__(Raised)
        token = PyContextVar_Set(CURRENT, raised)
        if outer is not None and outer.is_open:
            raised.token = token
    raised.is_open = True
    return raised


cdef int leave(Raised raised) except -1:
    """The app has returned."""
    raised.close()
    if raised.token is not None:
        token, raised.token = raised.token, None
        if get_value(CURRENT) is raised:  # a dropped coroutine is closed in another context
            PyContextVar_Reset(CURRENT, token)
    return 0
