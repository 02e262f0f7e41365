"""Estimates the wait in a queue inside the app, for the shedder."""

cimport cython


@cython.final
cdef class AppQueue:
    def __init__(self, uint64_t max_wait, pool_waiting):
        self.max_wait = max_wait
        self.pool_waiting = pool_waiting

    cdef uint64_t delay(self, Request request, uint64_t now) except? 0:
        return 0

    cdef int begin(self, Flight* flight, Request request, uint64_t now) except -1:
        flight.is_open = True
        return 0

    cdef void end(self, Flight* flight, uint64_t now) noexcept:
        flight.is_open = False

    cdef void on_reject(self, uint64_t now) noexcept:
        pass

    cdef uint64_t workers(self) noexcept:
        return 0

    cdef void reset(self) noexcept:
        pass
