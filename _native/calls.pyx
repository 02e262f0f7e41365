"""Puts users' calls through a breaker."""

cimport cython
from cpython.object cimport PyObject_Call

from .breaker cimport ADMITTED, FAILURE, NEITHER, SUCCESS, Call, Machine, Outcome
from .layout cimport REFUSED, SERVED
from .records cimport count


cdef extern from "Python.h":
    bint PyCoro_CheckExact(object)


cdef inline object _admit(Machine machine, Call* call):
    """The refusal, or None."""
    cdef int verdict = machine.admit(call)
    if verdict != ADMITTED:
        count(machine._record, REFUSED)
        return machine.refusal(verdict)
    if call.ticket:
        count(machine._record, SERVED)
    return None


@cython.final
cdef class CallPermit:
    """One call that a breaker has admitted. Its result is recorded when the ``with`` block ends."""

    cdef Machine machine
    cdef Call call
    cdef bint failed

    def __init__(self, Machine machine not None):
        self.machine = machine
        refusal = _admit(machine, &self.call)
        if refusal is not None:
            raise refusal

    def fail(self):
        """Count the call as a failure, though it raises nothing."""
        self.failed = True

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        cdef Outcome outcome = SUCCESS if error is None else self.machine.judge(error)
        self.machine.finish(&self.call, FAILURE if self.failed else outcome)

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, error, traceback):
        self.__exit__(kind, error, traceback)

    def __del__(self):
        if self.call.ticket:
            self.machine.finish(&self.call, FAILURE if self.failed else NEITHER)


@cython.binding(True)
def guard_function(Machine machine not None, function, finish_later):
    """Wrap a plain function.

    If it turns out to return a coroutine, ``finish_later(permit, coroutine)`` is returned instead.
    """

    def guarded(*args, **kwargs):
        cdef Call call
        cdef CallPermit permit
        refusal = _admit(machine, &call)
        if refusal is not None:
            if machine._fallback is None:
                raise refusal
            return machine._fallback(refusal, *args, **kwargs)
        try:
            result = PyObject_Call(function, args, kwargs)
        except BaseException as error:
            machine.finish(&call, machine.judge(error))
            raise
        if PyCoro_CheckExact(result):
            permit = CallPermit.__new__(CallPermit)
            permit.machine = machine
            permit.call = call
            return finish_later(permit, result)
        machine.finish(&call, SUCCESS)
        return result

    return guarded
