"""The permit and the function wrapper that run users' calls through a breaker."""

cimport cython
from cpython.object cimport PyObject

from .state_machine cimport ADMITTED, Call, StateMachine
from ..base.deadlines cimport current_deadline, is_due
from ..base.vectorcall cimport Arguments, call_directly, call_with
from ..shm.layout cimport REFUSED, SERVED
from .outcomes cimport (
    ABANDONED, CUT_SHORT, DECLINED, FAILURE, NEITHER, SUCCESS, Outcome, finish_call, judge_error,
    note_answer,
)
from ..shm.records cimport count

from functools import partial
from types import FunctionType, MethodType


cdef extern from "Python.h":
    bint PyCoro_CheckExact(object)
    object PyVectorcall_Call(object function, tuple args, dict kwargs)


cdef inline object _admit(StateMachine machine, Call* call, bint has_timeout):
    """Admit and count a call. Return the refusal, or None if it is admitted."""
    cdef int verdict
    first_sync = machine.attachment.first_sync
    if first_sync is not None:
        first_sync.wait()
    verdict = machine.admit(call, has_timeout)
    if verdict != ADMITTED:
        count(machine._record, REFUSED)
        return machine.refusal(verdict)
    if call.worker_id:
        count(machine._record, SERVED)
    return None


cdef int _finish_with_error(StateMachine machine, Call* call, object error) except -1:
    """Judging an error runs Python, where a signal handler or a time-out may raise."""
    cdef Outcome outcome = NEITHER
    try:
        outcome = judge_error(machine, error)
    finally:
        finish_call(machine, call, outcome)
    return 0


@cython.final
cdef class CallPermit:
    """One call that a breaker has admitted. Its result is recorded when the ``with`` block ends."""

    cdef StateMachine machine
    cdef Call call
    cdef Outcome given  # SUCCESS until its caller says otherwise

    def __init__(self, StateMachine machine not None, *, bint has_timeout=False,
                 bint should_end=False):
        self.machine = machine
        refusal = _admit(machine, &self.call, has_timeout)
        if refusal is not None:
            raise refusal
        self.call.should_end = should_end

    def fail(self):
        """Count the call as a failure, though it raises nothing."""
        self.given = CUT_SHORT if is_due(current_deadline()) else FAILURE

    def _count_as(self, str outcome not None):
        """For the HTTP clients, which know more than an exception says: see outcomes.pyx."""
        self.given = {"neither": NEITHER, "declined": DECLINED, "cut_short": CUT_SHORT}[outcome]

    def answered(self):
        """Note that a stream has delivered a part. A probe succeeds at the first part."""
        if self.given == SUCCESS:
            note_answer(self.machine, &self.call)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if self.given == SUCCESS and error is not None:
            _finish_with_error(self.machine, &self.call, error)
        else:
            finish_call(self.machine, &self.call, self.given)

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, error, traceback):
        self.__exit__(kind, error, traceback)

    def __del__(self):
        if self.call.worker_id:
            outcome = ABANDONED if self.given == SUCCESS else self.given
            finish_call(self.machine, &self.call, outcome)


@cython.final
cdef class Guarded:
    """Wraps an ordinary function in a breaker. It binds and pickles as a function does.

    If the function returns a coroutine, the result is ``finish_later(permit, coroutine)``.
    Introspection sees ``likeness``, a real function that does the same.
    """

    cdef StateMachine machine
    cdef object function, finish_later, likeness
    cdef void* direct_call
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self, StateMachine machine not None, function, finish_later, likeness):
        self.machine = machine
        self.function = function
        self.finish_later = finish_later
        self.likeness = likeness
        call_directly(self, &self.direct_call, <void*>_call_guarded)

    def __call__(self, /, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    @property
    def __class__(self):
        return FunctionType  # frameworks ask inspect.isfunction

    def __getattr__(self, name):
        return getattr(self.likeness, name)

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return f"<{self.function!r} behind breaker {self.machine._record.name!r}>"


cdef object _call_guarded(Guarded guarded, Arguments* args, size_t nargsf, PyObject* names):
    cdef StateMachine machine = guarded.machine
    cdef Call call
    cdef CallPermit permit
    refusal = _admit(machine, &call, False)
    if refusal is not None:
        if machine._fallback is None:
            raise refusal
        return call_with(partial(machine._fallback, refusal), args, nargsf, names)
    try:
        result = call_with(guarded.function, args, nargsf, names)
    except BaseException as error:
        _finish_with_error(machine, &call, error)
        raise
    if PyCoro_CheckExact(result):
        permit = CallPermit.__new__(CallPermit)
        permit.machine = machine
        permit.call = call
        return guarded.finish_later(permit, result)
    finish_call(machine, &call, SUCCESS)
    return result
