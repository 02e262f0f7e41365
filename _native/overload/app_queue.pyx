"""Tells the shedder how long a request would wait in a queue inside the app, with no rule.

It sees all of a process's traffic, so its estimator is strict, and routes that do not use the
congested pool are told of no wait. To find those, one request at a time of an unknown route is let
in on *trial*. Paths are read only while a queue is known.
"""

cimport cython
from libc.string cimport memset

from ..base.clock cimport SECOND
from .flights cimport forget_flights, has_overtaken, open_uncounted
from .queue_estimator cimport Estimate
from .routes cimport new_route, note_end, note_queueing, place_of, route_tag

cdef double LONGEST = 3600 * SECOND  # so that a caller can add delays up


@cython.final
cdef class AppQueue:
    """`max_wait` is in nanoseconds. `pool_waiting` counts the work that waits for a thread."""

    def __init__(self, uint64_t max_wait, pool_waiting):
        self.max_wait = max_wait
        self.estimator = QueueEstimator(max(max_wait, 1) / 1e9, pool_waiting, is_strict=True)

    cdef uint64_t delay(self, Request request, uint64_t now) except? 0:
        """The wait that a new request can expect, or 0 if no queue is known."""
        cdef uint64_t tag
        cdef Route* route
        if self.estimator.known.throughput == 0:
            return 0
        tag = route_tag(request.method_name(), request.route())
        route = place_of(self.routes, tag)
        if route.tag == tag:
            if route.in_flight < route.allowance:
                return 0
        elif self.may_try(now):
            return 0
        return <uint64_t>min(self.estimator.wait() * self.max_wait, LONGEST)

    cdef int begin(self, Flight* flight, Request request, uint64_t now) except -1:
        cdef uint64_t tag
        cdef Route* route
        if self.estimator.known.throughput == 0:
            if self.has_routes:  # the next queue may be another pool's
                self.forget_routes()
            self.estimator.begin(flight, now)
            return 0
        tag = route_tag(request.method_name(), request.route())
        route = place_of(self.routes, tag)
        if route.tag != tag:
            if self.may_try(now):
                self.trial_began = now
            if route.in_flight == 0:
                route[0], self.has_routes = new_route(tag), True
        if route.tag == tag and route.in_flight < route.allowance:
            open_uncounted(&self.estimator.flights, flight, now)
        else:
            self.estimator.begin(flight, now)
        route.in_flight += route.tag == tag
        flight.route = tag
        return 0

    cdef void end(self, Flight* flight, uint64_t now) noexcept:
        cdef Route* route
        cdef bint overtook
        if not flight.is_open:
            return
        if flight.route:
            route = place_of(self.routes, flight.route)
            if flight.began == self.trial_began:
                self.trial_began = 0
            if route.tag == flight.route:
                overtook = has_overtaken(&self.estimator.flights, flight)
                if not overtook and flight.ahead >= 4:
                    note_queueing(route, now)
                note_end(route, flight.began, overtook, self.max_wait, now)
        if flight.generation:
            self.estimator.end(flight, now)
        flight.is_open = False

    cdef void on_reject(self, uint64_t now) noexcept:
        """A request was shed, for this queue or for one in front of the app."""
        if self.estimator.wait():
            self.estimator.on_reject(now)

    cpdef uint64_t workers(self) noexcept:
        """The pool's size as far as it is known, or 0 if no queue is."""
        cdef Estimate* known = &self.estimator.known
        if known.throughput == 0:
            return 0
        return <uint64_t>max(1.0, max(known.throughput, known.peak) * known.baseline + 0.5)

    cdef void reset(self) noexcept:
        forget_flights(&self.estimator.flights)
        self.estimator.reset()
        self.forget_routes()

    cdef bint may_try(self, uint64_t now) noexcept:
        return self.trial_began == 0 or now > self.trial_began + self.max_wait

    cdef void forget_routes(self) noexcept:
        memset(self.routes, 0, sizeof(self.routes))
        self.has_routes, self.trial_began = False, 0
