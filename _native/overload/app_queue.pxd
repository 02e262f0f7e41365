cimport cython
from libc.stdint cimport uint64_t

from ..http.request cimport Request
from .flights cimport Flight
from .queue_estimator cimport QueueEstimator
from .routes cimport ROUTES, Route


@cython.final
cdef class AppQueue:
    cdef QueueEstimator estimator
    cdef uint64_t max_wait
    cdef bint has_routes
    cdef uint64_t trial_began  # 0 if no request is on trial
    cdef Route routes[ROUTES]

    cdef uint64_t delay(self, Request request, uint64_t now) except? 0
    cdef int begin(self, Flight* flight, Request request, uint64_t now) except -1
    cdef void end(self, Flight* flight, uint64_t now) noexcept
    cdef void on_reject(self, uint64_t now) noexcept
    cpdef uint64_t workers(self) noexcept
    cdef void reset(self) noexcept

    cdef bint may_try(self, uint64_t now) noexcept
    cdef void forget_routes(self) noexcept
