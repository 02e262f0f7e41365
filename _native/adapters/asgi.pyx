"""The ASGI response path, for requests that are admitted."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.contextvars cimport PyContext_CopyCurrent
from cpython.object cimport PyObject, PyTypeObject
from cpython.set cimport PySet_Add, PySet_Discard
from cpython.unicode cimport PyUnicode_AsLatin1String

from ..base.text cimport equals
from ..base.vectorcall cimport Arguments, call_directly, call_with, is_direct_call
from ..http.headers cimport with_room
from ..http.request cimport HeaderName, Request, new_request
from ..gate.applied cimport AppliedRule
from ..gate.gate cimport Gate
from ..gate.held_slots cimport HeldSlots, new_held_slots
from ..gate.permit cimport Permit
from ..gate.preflight cimport settle_preflight
from .refusal_log cimport RefusalLog, close_refusal_log, open_refusal_log

from ..gate.gate import CONTEXT_KEY as _CONTEXT_KEY
from ..gate.permit import RAISED
from ..http.methods import WEBSOCKET


cdef extern from "Python.h":
    object PyMethod_New(object function, object self)  # cpython.method has Python 2's
    # `sys.get_asyncgen_hooks().firstiter`, without the cost of making that tuple.
    PyObject* LOOPS_HOOK "PyThreadState_Get()->async_gen_firstiter"


cdef str CONTEXT_KEY = _CONTEXT_KEY
cdef HeaderName ORIGIN = HeaderName("Origin")
cdef tuple NO_ARGUMENTS = ()
cdef RefusalLog NOT_BEGUN = RefusalLog()


@cython.final
cdef class _Done:
    """A coroutine that has nothing to do. Unlike a real one, it can be awaited again and again."""

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration

    def send(self, value):
        raise StopIteration

    def throw(self, error, *rest):
        raise error

    def close(self):
        pass


cdef _Done DONE = _Done()


@cython.final
cdef class Entrance:
    """Takes an adapter's requests of one kind to its gate, and wraps their ``send``.

    `kind` is a subclass of `SendWrapper`, whose Python methods are the slow paths. `timer` is a
    `HoldTimer` that has not started.
    """

    cdef object adapter, receive, send_watched, review, wait_for_release
    cdef object timer  # the latest; one that is replaced runs until it is empty
    cdef type kind
    cdef Gate gate

    def __init__(self, adapter, type kind not None, timer):
        if not issubclass(kind, SendWrapper):
            raise TypeError("kind must be a subclass of SendWrapper")
        self.adapter = adapter
        self.gate = <Gate?>adapter.gate
        self.kind = kind
        self.timer = timer
        self.receive = kind.receive
        self.send_watched = kind._send_watched
        self.review = kind._review
        self.wait_for_release = kind._wait_for_release

    def admit(self, scope, receive, send, /):
        """Pass a request through the gate, and return the wrapper that has its permit."""
        cdef Request request = new_request(scope, True, self.gate.proxies)
        cdef SendWrapper wrapper = <SendWrapper>(<PyTypeObject*>self.kind).tp_new(
            self.kind, <PyObject*>NO_ARGUMENTS, NULL)
        request._receive = receive
        wrapper.entrance = self
        wrapper._adapter = self.adapter
        wrapper._receive = receive
        wrapper._send = send
        wrapper._refusal_log = NOT_BEGUN
        call_directly(wrapper, &wrapper.direct_call, <void*>_call_send_wrapper)
        wrapper._permit = self.gate.receive(request, self.adapter, False)
        return wrapper


cdef class SendWrapper:
    """Wraps the server's ``send`` for one request, to add headers and see the response end.

    The start of a successful response is `held` until the next message, since a stream can still be
    refused before its first chunk. A `HoldTimer` sends it if that takes too long. For other
    messages the wrapper returns the server's own awaitable.
    """

    cdef Entrance entrance
    cdef readonly Permit _permit
    cdef readonly RefusalLog _refusal_log
    cdef readonly object _adapter, _receive, _send
    cdef readonly int status  # of the response, or 0
    cdef public object read_ahead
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

    def __init__(self, *args, **kwargs):
        raise TypeError("wrappers are made by an Entrance")

    def begin(self):
        """Prepare for the app to run, and return the ``receive`` to give it.

        Return False instead if the request is refused, or has yet to wait.
        """
        if self._permit.waiting or self._permit.refusal is not None:
            return False
        self._refusal_log = open_refusal_log(False)
        if (self._permit.has_breaker or self.read_ahead is not None
                or not equals(self._permit.request.method_name(), b"GET")):
            return PyMethod_New(self.entrance.receive, self)
        self.has_read_body = True  # assumed: a GET hardly ever has a body
        return self._receive

    def finish(self):
        """Finish the permit of an app that has returned. False if `release` must come first."""
        if self.held is not None:
            return False
        self._permit.finish(self.status or 500, None, False)
        return True

    def end(self):
        self._permit.request.drop(CONTEXT_KEY)
        if self.status >= 500:
            self._permit.request.drop(RAISED)  # its traceback would make a cycle with the scope
        close_refusal_log(self._refusal_log)
        self.let_go()
        if self.cancel_release is not None:
            self.cancel_release()
        self.cancel_release = self.release_error = None

    def drop_held(self):
        self.let_go()

    @cython.final
    cdef int let_go(self) except -1:
        self.held = self.context = None
        return self.stop_timer()

    @cython.final
    cdef int stop_timer(self) except -1:
        if self.timer is not None:
            PySet_Discard(self.timer, self)
            self.timer = None
        return 0

    async def release(self, message):
        """Send the held messages, then the app's next message unless that is None."""
        if self.is_releasing or self.release_error is not None:
            await self.entrance.wait_for_release(self)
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
                self.let_go()
        if message is not None:
            await self.relay(message)

    def __call__(self, message):
        return self.relay(message)

    @cython.final
    cdef object relay(self, message):
        if self.is_replaced:
            return DONE
        if self.held is not None:
            return self.release(message)
        kind = message["type"]
        if equals(kind, b"http.response.body"):
            return self.pass_on(message)
        if equals(kind, b"http.response.start"):
            return self.start(message, True)
        if kind in ("websocket.http.response.start", "websocket.accept"):
            self.has_open_socket = kind == "websocket.accept"
            return self.start(message, False)
        if kind == "websocket.close":
            self.status = self.status or 403
            self.has_open_socket = False
        return self.pass_on(message)

    @cython.final
    cdef object pass_on(self, message):
        if self._permit.needs_finish or self._permit.deadline is not None or self.drains:
            return self.entrance.send_watched(self, message)
        return self._send(message)

    @cython.final
    cdef object start(self, message, bint is_http):
        cdef dict start = _copy(message)
        cdef list headers
        self._permit.free_worker()
        self.status = start.get("status", 101)
        if self.status >= 500 or self.status >= 400 and self._refusal_log.errors is not None:
            reviewed = self.entrance.review(self, message)
            if hasattr(reviewed, "__await__"):
                return reviewed
            start = _copy(reviewed)
        start["headers"] = headers = with_room(start.get("headers") or ())
        if self._permit.request.has_deposit:
            settle_preflight(self._permit, self.status, headers)
        self._permit.add_headers_to(headers, True)
        if not is_http or self.status >= 300:
            self._refusal_log.close()
            return self.pass_on(start)
        self.held = [start]
        self.context = PyContext_CopyCurrent()
        self.timer = self.entrance.timer
        run = self.timer.run
        hook = None if run is None else run()
        if <PyObject*>hook != LOOPS_HOOK:  # which is never None, but may be NULL
            self.timer = self.entrance.timer = self.timer.of_this_loop()
        PySet_Add(self.timer, self)
        return DONE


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


cpdef last_header(scope, bytes name):
    """Return the last value of a request's header, or None. `name` is in lower case."""
    found = None
    for key, value in scope.get("headers") or ():
        if len(key) == len(name) and key == name:
            found = value
    return found


def may_have_body(scope):
    """Whether a request may have a body. Under HTTP/2 no header need announce one."""
    length = last_header(scope, b"content-length")
    if length is not None:
        return length != b"0"
    return (scope.get("method") in ("PATCH", "POST", "PUT")
            or last_header(scope, b"transfer-encoding") is not None)


def has_origin(Request request not None):
    """Whether a request has an ``Origin`` header. ``request.headers`` is slow to say no."""
    return request.header(ORIGIN, None) is not None


def encode_headers(list headers not None):
    """Turn headers of text into ASGI's: bytes, with names in lower case."""
    cdef list encoded = []
    for name, value in headers:
        encoded.append((_lower(PyUnicode_AsLatin1String(name)), PyUnicode_AsLatin1String(value)))
    return encoded


cdef bytes _lower(bytes name):
    cdef bytes lowered = PyBytes_FromStringAndSize(NULL, len(name))
    cdef char* to = lowered
    cdef char letter
    for letter in name:
        to[0] = letter + 32 if b"A" <= letter <= b"Z" else letter
        to += 1
    return lowered


cdef inline dict _copy(message):
    return (<dict>message).copy() if type(message) is dict else dict(message)


cdef bint _is_empty_end(message) except -1:
    return (message is not None and message["type"] == "http.response.body"
            and not (message.get("body") or message.get("more_body")))


cdef object _call_send_wrapper(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_direct_call(self, SendWrapper, nargsf, names, 1):
        return (<SendWrapper>self).relay(<object>args[0])
    return call_with(self.__call__, args, nargsf, names)
