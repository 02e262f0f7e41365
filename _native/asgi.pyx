"""The ASGI response path, for requests that are admitted."""

cimport cython
from cpython.object cimport PyObject

from .calling cimport Arguments, call_directly, call_with, is_plain_call
from .headers cimport with_room
from .permit cimport Permit

import sys

from .permit import RAISED

cdef frozenset STARTS = frozenset(
    {"http.response.start", "websocket.http.response.start", "websocket.accept"})


cdef class Relay:
    """Stands in for ``send``. A subclass supplies ``_send_watched``, for permits that watch.

    It returns the server's own awaitable, so a message costs no coroutine of ours.
    """

    cdef readonly Permit _permit
    cdef readonly object _receive, _send
    cdef public object status, read_ahead
    cdef public bint has_open_socket
    cdef void* direct_call

    def __init__(self, Permit permit not None, receive, send):
        self._permit = permit
        self._receive = receive
        self._send = send
        self.status = 0
        call_directly(self, &self.direct_call, <void*>_call_relay)

    def __call__(self, message):
        return self.relay(message)

    @cython.final
    cdef object relay(self, message):
        cdef Permit permit = self._permit
        cdef list headers
        kind = message["type"]
        if kind in STARTS:
            self.status = message.get("status", 101)
            self.has_open_socket = kind == "websocket.accept"
            headers = with_room(message.get("headers") or ())
            size = len(headers)
            permit.add_headers_to(headers, True)
            if len(headers) > size:
                message = (<dict>message).copy() if type(message) is dict else dict(message)
                message["headers"] = headers
            # Starlette sends its 500 from an except block, and a breaker may ignore that error.
            if permit.has_breaker and self.status == 500 and isinstance(sys.exception(), Exception):
                permit.request.raw[RAISED] = sys.exception()
        elif kind == "websocket.close":
            self.status = self.status or 403
            self.has_open_socket = False
        return self._send_watched(message) if permit.watches else self._send(message)


cdef object _call_relay(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_plain_call(self, Relay, nargsf, names, 1):
        return (<Relay>self).relay(<object>args[0])
    return call_with(self.__call__, args, nargsf, names)
