cimport cython
from libc.stdint cimport uint64_t

from ..http.request cimport Request
from .adaptive_limit cimport Flight


@cython.final
cdef class AppQueue:
    cdef uint64_t max_wait
    cdef object pool_waiting

    cdef uint64_t delay(self, Request request, uint64_t now) except? 0
    cdef int begin(self, Flight* flight, Request request, uint64_t now) except -1
    cdef void end(self, Flight* flight, uint64_t now) noexcept
    cdef void on_reject(self, uint64_t now) noexcept
    cdef uint64_t workers(self) noexcept
    cdef void reset(self) noexcept
