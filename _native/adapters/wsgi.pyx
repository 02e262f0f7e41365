"""The WSGI request path (PEP 3333), for requests that are admitted."""

cimport cython
from cpython.object cimport PyObject

from ..base.vectorcall cimport Arguments, call_directly, call_with, is_direct_call
from ..gate.gate cimport Gate
from ..http.headers cimport with_room
from ..gate.permit cimport Permit, is_event_stream
from ..gate.preflight cimport settle_preflight
from .refusal_log cimport RefusalLog, close_refusal_log, open_refusal_log
from ..http.request cimport new_request

from ..gate.gate import CONTEXT_KEY as _CONTEXT_KEY
from ..gate.permit import RAISED
from ..base.refusals import Refused

cdef str CONTEXT_KEY = _CONTEXT_KEY
cdef object END = object()


cdef enum:
    # A last chunk up to this size goes straight into the socket's buffer.
    SMALL_CHUNK = 65536


cdef class WSGIFastPath:
    """The base of ``WSGIMiddleware``. It leaves refusals and errors to its `adapter`."""

    cdef public object app
    cdef public object _is_exempt  # None, or a test of the environ
    cdef object adapter
    cdef Gate gate
    cdef void* direct_call

    def __init__(self, app, adapter):
        self.app = app
        self.gate = <Gate?>adapter.gate
        self.adapter = adapter
        call_directly(self, &self.direct_call, <void*>_call_fast_path)

    def __call__(self, environ, start_response):
        return self.serve(environ, start_response)

    @cython.final
    cdef object serve(self, environ, start_response):
        cdef Permit permit = self.gate.receive(
            new_request(environ, False, self.gate.proxies), self.adapter,
            self._is_exempt is not None and self._is_exempt(environ))
        cdef StartResponse response
        cdef RefusalLog refusal_log
        if permit.waiting:
            self.adapter.wait(permit)
        if permit.refusal is not None:
            return self.adapter.send_refusal(permit, start_response)
        if permit.has_breaker:
            self.adapter.watch_input(environ)
        response = StartResponse.__new__(StartResponse)
        response.adapter = self.adapter
        response.permit = permit
        response.server = start_response
        response.unsent = -1
        response.refusal_log = refusal_log = open_refusal_log(True)
        call_directly(response, &response.direct_call, <void*>_call_start_response)
        try:
            return response.wrap(self.app(environ, response))
        except BaseException as error:
            body = response.fail(error)
            if body is None:
                raise
            return body
        finally:
            response.refusal_log = None
            close_refusal_log(refusal_log)
            permit.request.drop(CONTEXT_KEY)


@cython.final
@cython.freelist(8)
cdef class StartResponse:
    """Wraps the server's ``start_response`` for one request, and tracks the response."""

    cdef object adapter
    cdef Permit permit
    cdef RefusalLog refusal_log  # None once the server has the body
    cdef object server
    cdef object write  # what the server's start_response has returned
    cdef object answer  # to a refusal, in place of the app's 500
    cdef int status  # 0 until the server has one
    cdef bint sent  # the status has gone to the client
    cdef long long unsent  # bytes of the Content-Length, or -1
    cdef void* direct_call

    def __call__(self, status, headers, exc_info=None):
        return self.start(status, headers, exc_info)

    cdef object start(self, status, headers, exc_info):
        cdef list all_headers = with_room(headers)
        cdef Permit permit = self.permit
        cdef bint is_error = _is_error(status)
        if is_error and self.is_replaced(_number(status[:3]), all_headers, exc_info):
            return len  # a write that sends nothing
        if permit.request.has_deposit:
            settle_preflight(permit, _number(status[:3]), all_headers)
        permit.add_headers_to(all_headers, False)
        if exc_info is None:
            self.write = self.server(status, all_headers)
        else:
            self.adapter.forget_headers(self.server, self.write)
            self.write = self.server(status, all_headers, exc_info)
        self.status = 200
        if permit.needs_finish:
            self.read_headers(status, all_headers)
        elif is_error and self.refusal_log is not None and self.refusal_log.token is None:
            # No outer adapter needs the error, and its traceback makes a cycle with the environ.
            permit.request.drop(RAISED)
        if not permit.has_breaker:
            return self.write
        if is_event_stream(all_headers):
            permit.answered(self.status)
        return self.adapter.watch_write(permit, self.status, self.write)

    cdef bint is_replaced(self, int status, list headers, exc_info) except -1:
        if self.refusal_log is not None and (status == 500 or self.refusal_log.errors is not None):
            self.answer = self.answer or self.adapter.review(
                self.permit, status, headers, self.refusal_log.errors, exc_info)
        return self.answer is not None

    cdef int read_headers(self, status, list headers) except -1:
        self.status = _number(status[:3])
        self.unsent = 0 if self.status in (204, 304) else -1
        for name, value in headers:
            if len(name) == 14 and name.lower() == "content-length":
                self.unsent = _number(value)
        return 0

    cdef object fail(self, error):
        """Finish a request that raised. Returns a refusal's body, or None to raise the error."""
        refusal = self.adapter.fail(self.permit, error, self.status if self.sent else 0)
        if refusal is None or self.sent:
            return None
        return self.send(self.answer or self.adapter.refuse(self.permit, refusal), error)

    cdef object send(self, answer, error):
        """Send a refusal's answer. The server raises `error` if it has sent the app's headers."""
        exc_info = None
        if self.status:
            self.adapter.forget_headers(self.server, self.write)
            exc_info = type(error), error, error.__traceback__
        return self.adapter.send(self.permit, answer, self.server, exc_info)

    cdef object wrap(self, body):
        cdef Body wrapped
        cdef bint is_list = type(body) is list or type(body) is tuple
        if self.answer is None:
            if is_list and not self.permit.needs_finish:
                self.permit.deadline = None
                self.permit.free_worker()
                return body
            if not is_list and _is_file(body, self.permit.request.fields.get("wsgi.file_wrapper")):
                self.permit.end_deadline()  # this thread may serve others while the file is sent
                if self.permit.needs_finish:
                    self.permit.answered(self.status)
                    _finish_on_close(body, self.permit, self.status)
                self.permit.free_worker()
                return body
            wrapped = SizedBody.__new__(SizedBody) if is_list else Body.__new__(Body)
            wrapped.begin(self, body)
            if is_list and self.unsent < 0 and len(body) == 1:
                self.unsent = len(body[0])
            if self.permit.in_flight is not None:
                self.permit.in_flight.answered()
            if self.answer is None:  # a generator calls start_response only in begin()
                return wrapped
        _close(body)
        return self.send(self.answer, Refused())


cdef object _call_fast_path(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_direct_call(self, WSGIFastPath, nargsf, names, 2):
        return (<WSGIFastPath>self).serve(<object>args[0], <object>args[1])
    return call_with(self.__call__, args, nargsf, names)


cdef object _call_start_response(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_direct_call(self, StartResponse, nargsf, names, 2):
        return (<StartResponse>self).start(<object>args[0], <object>args[1], None)
    return call_with(self.__call__, args, nargsf, names)


cdef inline bint _is_error(status) except -1:
    return isinstance(status, str) and len(<str>status) > 0 and (<str>status)[0] in "45"


cdef int _close(body) except -1:
    close = getattr(body, "close", None)
    if close is not None:
        close()
    return 0


cdef long long _number(text) except? -1:
    try:
        return int(text)
    except (ValueError, TypeError, OverflowError):
        return -1


cdef bint _is_file(body, file_wrapper) except -1:
    if isinstance(file_wrapper, type):
        return isinstance(body, file_wrapper)
    # uWSGI's is a function that returns the file itself.
    return file_wrapper is not None and hasattr(body, "fileno")


cdef object _finish_on_close(body, Permit permit, int status):
    """Patch ``close`` in place: the server uses sendfile only for its own file wrapper."""
    close_file = getattr(body, "close", None)

    def close():
        try:
            if close_file is not None:
                close_file()
        finally:
            permit.finish(status, None, True)

    try:
        body.close = close
    except AttributeError:
        permit.finish(status, None, True)


@cython.freelist(8)
cdef class Body:
    """Wraps the app's iterable, to finish the permit when the response ends."""

    cdef StartResponse response
    cdef object body, chunks, first
    cdef bint has_first, closed

    cdef int begin(self, StartResponse response, body) except -1:
        """Get the first chunk at once: granian sends the status as soon as it has the iterable."""
        self.response = response
        self.body = body
        try:
            self.chunks = iter(body)
            self.first = next(self.chunks, END)
        except BaseException:
            _close(body)
            raise
        self.has_first = True
        return 0

    def __iter__(self):
        return self

    def __next__(self):
        cdef StartResponse response = self.response
        cdef Permit permit = response.permit
        if self.has_first:
            chunk, self.first, self.has_first = self.first, None, False
        else:
            try:
                chunk = next(self.chunks, END)
            except BaseException as error:
                # Other servers can still replace a response of which all chunks were empty.
                response.sent |= permit.request.raw.get("SERVER_SOFTWARE") == "Granian"
                answer = response.fail(error)
                if answer is None:
                    raise
                _close(self.body)
                self.body, self.chunks = answer, iter(answer)
                return next(self.chunks)
        if chunk is END:
            permit.finish(response.status, None, True)
            raise StopIteration
        if response.unsent >= 0:  # with no body, the headers are the last of it
            response.unsent -= len(chunk)
            # The client may send its next request as soon as it has this, so free the slot first.
            if response.unsent == 0 and len(chunk) <= SMALL_CHUNK:
                permit.finish(response.status, None, True)
        if chunk:
            response.sent = True
            if permit.has_breaker:
                permit.answered(response.status)
        return chunk

    def close(self):
        if self.closed:
            return
        self.closed = True
        try:
            _close(self.body)
        finally:
            self.response.permit.finish(self.response.status, None, False)


@cython.final
cdef class SizedBody(Body):
    """A body with a length, since servers work out a Content-Length if that length is 1."""

    cdef bint was_iterated

    def __iter__(self):
        """gevent and eventlet take it for a list, and go through it twice: once to measure it."""
        if self.was_iterated:
            return iter(self.body)
        self.was_iterated = True
        return iter(self.__next__, END)

    def __len__(self):
        return len(self.body)
