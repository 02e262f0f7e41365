cimport cython
from libc.stdint cimport uint64_t

from ..shm.records cimport Record


cdef struct Flight:  # one request, from its admission to its end
    bint is_open
    uint64_t began
    uint64_t ahead  # in flight when it began
    uint64_t ended_before  # requests that had ended in turn by then

cdef struct Sums:  # of the requests that ended since a time; in seconds
    uint64_t since
    double count, total, squares
    double times, time_squares, products  # of when each ended, for the slope of latency
    double ahead, disorder  # the requests before them, and the places that they gained or lost
    double came, refused  # meanwhile
    double busy  # the integral of the number in flight


@cython.final
cdef class AdaptiveLimit:
    cdef Record record
    cdef public uint64_t max_wait
    cdef readonly uint64_t limit
    cdef uint64_t live, stuck, stuck_since  # those in flight that count, and those given up on
    cdef readonly double baseline
    cdef uint64_t owner, resets, ended, last_event, last_progress, last_rejected
    cdef Sums round, streak
    # Without a limit.
    cdef bint is_warm
    cdef double streak_in_flight
    cdef double usual, marked_latency, marked_in_flight, marked_residence, marked_slow
    cdef double steady_throughput, steady_latency  # the best seen, and the latest
    cdef uint64_t window_began
    cdef double came, came_before, went  # in this window, and in the one before
    # With one.
    cdef double throughput, before_probe, aim
    cdef bint is_cut, is_probing, is_draining, is_relaxed, is_in_doubt, is_guessed
    cdef uint64_t changed, settled, probe_began, next_probe

    cpdef void refresh(self, uint64_t resets) noexcept
    cdef uint64_t allowance(self, uint64_t owner, int rank, uint64_t now) noexcept
    cdef void on_reject(self, int rank, uint64_t now) noexcept
    cdef void begin(self, Flight* flight, int rank, uint64_t now) noexcept
    cdef void end(self, Flight* flight, uint64_t now) noexcept

    cdef void recall(self) noexcept
    cdef void pass_on(self, double throughput, double latency) noexcept
    cdef void pass_time(self, uint64_t now) noexcept
    cdef double goal(self) noexcept
    cdef double ceiling(self) noexcept
    cdef void set_limit(self, double limit, uint64_t now) noexcept
    cdef void aim_at(self, double aim, double latency, uint64_t now) noexcept
    cdef void watch_streak(
        self, double latency, double ahead, double passed, uint64_t now
    ) noexcept
    cdef void watch_surge(self, uint64_t now) noexcept
    cdef void engage(self, double throughput, double latency, uint64_t now) noexcept
    cdef void watch_round(self, double latency, uint64_t now) noexcept
    cdef void mark(self, double latency, double residence, double slow) noexcept
    cdef bint has_no_queue(self, double latency) noexcept
    cdef void adjust(self, double latency, double in_flight_mean, uint64_t now) noexcept
