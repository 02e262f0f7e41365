"""The WSGI request path (PEP 3333), for requests that are admitted."""

cimport cython
from cpython.object cimport PyObject

from .calling cimport Arguments, call_directly, call_with, is_plain_call
from .gate cimport Gate
from .headers cimport with_room
from .permit cimport Permit
from .request cimport new_request

import sys

from .gate import VISIT as _VISIT
from .refusals import Refused

cdef str VISIT = _VISIT


cdef enum:
    # A last chunk up to this size goes straight into the socket's buffer.
    SMALL_CHUNK = 65536


cdef class Application:
    """The compiled part of ``WSGIMiddleware``, which supplies the methods for slow paths."""

    cdef public object app
    cdef public object _is_exempt  # None, or a test of the environ
    cdef object front
    cdef Gate gate
    cdef void* direct_call

    def __init__(self, app, Gate gate not None, front):
        self.app = app
        self.gate = gate
        self.front = front
        call_directly(self, &self.direct_call, <void*>_call_application)

    def __call__(self, environ, start_response):
        return self.serve(environ, start_response)

    @cython.final
    cdef object serve(self, environ, start_response):
        cdef Permit permit = self.gate.receive(
            new_request(environ, False, self.gate.proxies), self.front,
            self._is_exempt is not None and self._is_exempt(environ))
        cdef Exchange exchange
        if permit.waiting:
            self._wait(permit)
        if permit.refusal is not None:
            return self._refuse(permit, permit.refusal, start_response, None)
        if permit.has_breaker:
            self._watch_input(environ)
        exchange = Exchange.__new__(Exchange)
        exchange.application = self
        exchange.permit = permit
        exchange.server = start_response
        exchange.unsent = -1
        call_directly(exchange, &exchange.direct_call, <void*>_call_exchange)
        try:
            body = self.app(environ, exchange)
        except Refused as refusal:
            return exchange.replace(refusal)
        except BaseException as error:
            environ.pop(VISIT, None)
            permit.finish(0, error, False)
            raise
        return exchange.wrap(body, environ)


@cython.final
@cython.freelist(8)
cdef class Exchange:
    """Stands in for ``start_response``."""

    cdef Application application
    cdef Permit permit
    cdef object server
    cdef int status
    cdef bint sent  # the status has gone to the client
    cdef long long unsent  # bytes of the Content-Length, or -1
    cdef void* direct_call

    def __call__(self, status, headers, exc_info=None):
        return self.start(status, headers, exc_info)

    cdef object start(self, status, headers, exc_info):
        cdef list all_headers = with_room(headers)
        self.permit.request.drop(VISIT)
        self.permit.add_headers_to(all_headers, False)
        if self.permit.watches:
            self.note(status, all_headers)
        self.status = self.status or 200
        if exc_info is None:
            write = self.server(status, all_headers)
        else:
            write = self.server(status, all_headers, exc_info)
        if self.permit.has_breaker:
            return self.application._watch_write(self.permit.request.raw, write)
        return write

    cdef int note(self, status, list headers) except -1:
        self.status = _number(status[:3])
        self.unsent = 0 if self.status in (204, 304) else -1
        for name, value in headers:
            if len(name) == 14 and name.lower() == "content-length":
                self.unsent = _number(value)
        return 0

    cdef object replace(self, refusal):
        """Answer with a refusal that escaped the app. If it is too late, the server raises it."""
        self.permit.finish(self.status if self.sent else 0, refusal, False)
        return self.application._refuse(
            self.permit, refusal, self.server, sys.exc_info() if self.status else None)

    cdef object wrap(self, body, environ):
        cdef Body wrapped
        cdef bint is_list = type(body) is list or type(body) is tuple
        if is_list and not self.permit.watches:
            return body
        if not is_list and _is_file(body, environ.get("wsgi.file_wrapper")):
            if self.permit.watches:
                _finish_on_close(body, self.permit, self.status)
            return body
        wrapped = SizedBody.__new__(SizedBody) if is_list else Body.__new__(Body)
        wrapped.exchange = self
        wrapped.body = body
        if is_list and self.unsent < 0 and len(body) == 1:
            self.unsent = len(body[0])
        return wrapped


cdef object _call_application(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_plain_call(self, Application, nargsf, names, 2):
        return (<Application>self).serve(<object>args[0], <object>args[1])
    return call_with(self.__call__, args, nargsf, names)


cdef object _call_exchange(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_plain_call(self, Exchange, nargsf, names, 2):
        return (<Exchange>self).start(<object>args[0], <object>args[1], None)
    return call_with(self.__call__, args, nargsf, names)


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
    """The server must get its own wrapper back, or it will not use sendfile."""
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


cdef class Body:
    """The app's iterable, watched to its end."""

    cdef Exchange exchange
    cdef object body
    cdef object chunks
    cdef bint closed

    def __iter__(self):
        return self

    def __next__(self):
        cdef Exchange exchange = self.exchange
        try:
            if self.chunks is None:
                self.chunks = iter(self.body)
            chunk = next(self.chunks, self)
        except Refused as refusal:
            self.chunks = iter(exchange.replace(refusal))
            return next(self.chunks)
        except BaseException as error:
            exchange.permit.finish(exchange.status if exchange.sent else 0, error, False)
            raise
        if chunk is self:
            exchange.permit.finish(exchange.status, None, True)
            raise StopIteration
        if chunk:
            exchange.sent = True
        if exchange.unsent >= 0:  # with no body, the headers are the last of it
            exchange.unsent -= len(chunk)
            # Once the client has this it may ask again at once, and its slot should be free.
            if exchange.unsent == 0 and len(chunk) <= SMALL_CHUNK:
                exchange.permit.finish(exchange.status, None, True)
        return chunk

    def close(self):
        if self.closed:
            return
        self.closed = True
        try:
            if hasattr(self.body, "close"):
                self.body.close()
        finally:
            self.exchange.permit.finish(self.exchange.status, None, False)


@cython.final
cdef class SizedBody(Body):
    """Servers work out a Content-Length from a body of length 1."""

    def __len__(self):
        return len(self.body)
