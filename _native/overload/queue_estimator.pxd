cimport cython
from libc.stdint cimport uint64_t

from .flights cimport Flight, Flights


cdef struct Round:  # sums over the requests that have ended since a time
    uint64_t since
    double count, latency, squares, in_flight
    double least  # latency; 0 if a request overtook the others

cdef struct Mark:  # an earlier round, to compare with
    uint64_t at
    double latency, in_flight

cdef struct Window:  # arrivals and ends since a time
    uint64_t since, ended_before
    double came, went
    int surges  # in a row, before it

cdef struct Backlog:  # at the latest step of the number in flight
    double in_flight, waiting  # for a thread; infinite if the pools were not asked
    int steps  # up, in a row, with which it has kept pace
    int doubts  # times that it has grown by itself under the limit
    uint64_t since  # the first step began; under the limit, the pools were last asked
    uint64_t ended_before  # the first step; under the limit, before it was set

cdef struct Estimate:  # all that a reset forgets; in seconds
    double throughput  # 0 while no queue is known
    double baseline  # the latency with no queue
    double latency, peak  # the latest mean, and the best throughput
    double floor  # stands in for a lower baseline, so that a round cuts the limit by half at most
    bint is_guess  # no round has ended since the queue was found
    int rounds, rises
    uint64_t rejected_at
    Round round
    Mark first, mark  # the first rise, and the latest rise or cut
    Window window
    Backlog backlog


@cython.final
cdef class QueueEstimator:
    cdef double max_wait  # in seconds
    cdef bint is_strict
    cdef object pool_waiting
    cdef Flights flights
    cdef Estimate known

    cdef void reset(self) noexcept
    cdef double limit(self, double share) noexcept
    cdef double wait(self) noexcept
    cdef void on_reject(self, uint64_t now) noexcept
    cdef void begin(self, Flight* flight, uint64_t now) noexcept
    cdef void end(self, Flight* flight, uint64_t now) noexcept

    cdef void age(self, uint64_t now) noexcept
    cdef bint is_long(self, double throughput) noexcept
    cdef void engage(self, double throughput, double latency, uint64_t now) noexcept
    cdef void lift(self, uint64_t now) noexcept
    cdef double ask_pools(self) noexcept
    cdef void watch_backlog(self, double in_flight, uint64_t now) noexcept
    cdef void doubt_backlog(self, uint64_t now) noexcept
    cdef void watch_window(self, double span, uint64_t now) noexcept
    cdef void watch_round(self, double span, uint64_t now) noexcept
    cdef bint is_queue(self, double in_flight, double throughput) noexcept
    cdef void adjust(self, uint64_t now) noexcept
