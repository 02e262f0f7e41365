"""The ASGI response path, for requests that are admitted."""

cimport cython
from cpython.contextvars cimport PyContext_CopyCurrent
from cpython.object cimport PyObject
from cpython.set cimport PySet_Add, PySet_Discard

from ..base.vectorcall cimport Arguments, call_directly, call_with, is_direct_call
from ..http.headers cimport with_room
from ..gate.applied cimport AppliedRule
from ..gate.held_slots cimport HeldSlots, new_held_slots
from ..gate.permit cimport Permit
from ..gate.preflight cimport settle_preflight
from .refusal_log cimport RefusalLog, close_refusal_log, open_refusal_log

from asyncio import _get_running_loop

from ..gate.gate import CONTEXT_KEY as _CONTEXT_KEY
from ..gate.permit import RAISED
from ..http.methods import WEBSOCKET


cdef extern from "Python.h":
    object PyMethod_New(object function, object self)  # cpython.method has Python 2's


cdef str CONTEXT_KEY = _CONTEXT_KEY
cdef object running_loop = _get_running_loop
cdef RefusalLog NOT_BEGUN = RefusalLog()
cdef frozenset STARTS = frozenset(
    {"http.response.start", "websocket.http.response.start", "websocket.accept"})


@cython.final
cdef class SendHooks:
    """An adapter, and the Python functions for its slow paths. Each takes the wrapper first."""

    cdef object adapter, receive, send_watched, review, wait_for_release

    def __init__(self, adapter, *, receive, send_watched, review, wait_for_release):
        self.adapter = adapter
        self.receive = receive
        self.send_watched = send_watched
        self.review = review
        self.wait_for_release = wait_for_release


cdef class SendWrapper:
    """Wraps the server's ``send`` for one request, to add headers and see the response end.

    The start of a successful response is `held` until the next message, since a stream can still be
    refused before its first chunk. A `HoldTimer` sends it if that takes too long. For other
    messages the wrapper returns the server's own awaitable.
    """

    cdef SendHooks hooks
    cdef readonly Permit _permit
    cdef readonly RefusalLog _refusal_log
    cdef readonly object _adapter, _receive, _send
    cdef public object status, read_ahead
    cdef public list held  # None when a message can go straight to the server
    cdef readonly bint is_releasing  # the server's send has the held messages, and has not returned
    cdef readonly object context  # of the app, when it started its response
    cdef object timer
    cdef public int ticks  # of that timer
    cdef public object cancel_release, release_error  # of the task that the timer has started
    cdef public int readers  # calls of receive that have not returned
    cdef public bint has_open_socket, has_read_body
    cdef public bint drains  # the response is to a refusal, and the request body is unread
    cdef public bint is_replaced  # a refusal's answer has replaced the app's response
    cdef void* direct_call

    def __init__(self, SendHooks hooks not None, Permit permit not None, receive, send):
        self.hooks = hooks
        self._adapter = hooks.adapter
        self._permit = permit
        self._receive = receive
        self._send = send
        self._refusal_log = NOT_BEGUN
        self.status = 0
        call_directly(self, &self.direct_call, <void*>_call_send_wrapper)

    def begin(self):
        """Prepare for the app to run, and return the ``receive`` to give it."""
        self._refusal_log = open_refusal_log(False)
        if (self._permit.has_breaker or self.read_ahead is not None
                or self._permit.request.method_name() != "GET"):
            return PyMethod_New(self.hooks.receive, self)
        self.has_read_body = True  # assumed: a GET hardly ever has a body
        return self._receive

    def finish(self):
        """Finish the permit of an app that has returned, unless its response has done so."""
        self._permit.finish(self.status or 500, None, False)

    def end(self):
        self._permit.request.drop(CONTEXT_KEY)
        if self.status >= 500:
            self._permit.request.drop(RAISED)  # its traceback would make a cycle with the scope
        close_refusal_log(self._refusal_log)
        self.drop_held()
        if self.cancel_release is not None:
            self.cancel_release()
        self.cancel_release = self.release_error = None

    cpdef drop_held(self):
        self.held = self.context = None
        self.stop_timer()

    @cython.final
    cdef int stop_timer(self) except -1:
        if self.timer is not None:
            PySet_Discard(self.timer, self)
            self.timer = None
        return 0

    async def release(self, message):
        """Send the held messages, then the app's next message unless that is None."""
        if self.is_releasing or self.release_error is not None:
            await self.hooks.wait_for_release(self)
        if self.held is not None:
            if self._refusal_log.errors is not None and self.held and _is_empty_end(message):
                # Starlette's BaseHTTPMiddleware ends a failed stream, and only then raises.
                self.held.append(message)
                return
            self.stop_timer()
            self._refusal_log.close()
            self.is_releasing = True
            try:
                for each in self.held:
                    await self.pass_on(each)
            finally:
                self.is_releasing = False
                self.drop_held()
        if message is not None:
            await self.relay(message)

    def __call__(self, message):
        return self.relay(message)

    @cython.final
    cdef object relay(self, message):
        if self.is_replaced:
            return _nothing()
        if self.held is not None:
            return self.release(message)
        kind = message["type"]
        if kind in STARTS:
            return self.start(kind, message)
        if kind == "websocket.close":
            self.status = self.status or 403
            self.has_open_socket = False
        return self.pass_on(message)

    @cython.final
    cdef object pass_on(self, message):
        if self._permit.needs_finish or self._permit.deadline is not None or self.drains:
            return self.hooks.send_watched(self, message)
        return self._send(message)

    @cython.final
    cdef object start(self, kind, message):
        cdef list headers
        self._permit.free_worker()
        self.status = message.get("status", 101)
        self.has_open_socket = kind == "websocket.accept"
        if self.status >= 500 or self.status >= 400 and self._refusal_log.errors is not None:
            reviewed = self.hooks.review(self, message)
            if hasattr(reviewed, "__await__"):
                return reviewed
            message = reviewed
        headers = with_room(message.get("headers") or ())
        if self._permit.request.has_deposit:
            settle_preflight(self._permit, self.status, headers)
        self._permit.add_headers_to(headers, True)
        message = (<dict>message).copy() if type(message) is dict else dict(message)
        message["headers"] = headers
        if kind != "http.response.start" or self.status >= 300:
            self._refusal_log.close()
            return self.pass_on(message)
        self.held = [message]
        self.context = PyContext_CopyCurrent()
        self.timer = self._adapter.hold_timer
        if self.timer.loop is not running_loop():
            self.timer = self._adapter.timer_of_this_loop()
        PySet_Add(self.timer, self)
        return _nothing()


@cython.final
cdef class SocketSlots:
    """The slots of rules for ``WEBSOCKET``, which outlast the permit of a socket's handshake."""

    cdef list kept

    def __cinit__(self):
        self.kept = []

    def take_from(self, Permit permit not None):
        cdef AppliedRule applied
        permit.merge_view_permits()
        applied = permit.applied_rules
        while applied is not None:
            if applied.held is not None and WEBSOCKET in (applied.rule.methods or ()):
                self.kept.append(_move_slots(applied.held))
            applied = applied.next

    def release(self):
        while self.kept:
            (<HeldSlots>self.kept.pop()).release()


cdef HeldSlots _move_slots(HeldSlots held):
    """Leave a breaker's call and an adaptive limit's slot: both judge a request by its latency."""
    cdef HeldSlots kept = new_held_slots(held.rule, held.attachment)
    kept.key_slot = held.key_slot
    held.key_slot.cell = NULL
    if held.rule.adaptive_limit is None:
        kept.slot, kept.marker = held.slot, held.marker
        held.slot.cell = held.marker.cell = NULL
    return kept


cdef bint _is_empty_end(message) except -1:
    return (message is not None and message["type"] == "http.response.body"
            and not (message.get("body") or message.get("more_body")))


async def _nothing():
    pass


cdef object _call_send_wrapper(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_direct_call(self, SendWrapper, nargsf, names, 1):
        return (<SendWrapper>self).relay(<object>args[0])
    return call_with(self.__call__, args, nargsf, names)
