"""Estimates how long a request waits, from several signals, as a pure function.

No signal is trusted alone. One that overstates, such as the stamp of a proxy whose clock is behind,
is bounded by what the worker has seen of its queue. One that sees no queue silences no other.
Times are in nanoseconds.
"""

from libc.stdint cimport uint64_t

from ..base.clock cimport MILLISECOND, NEVER


cdef struct Signals:
    # From watching the server's queues and its event loop: see server_queue.pyx.
    uint64_t since_empty  # since a worker that could have taken it found nothing waiting
    uint64_t at_least, at_most  # NEVER for `at_most` and `since_empty` if no queue is visible
    uint64_t maybe  # the age of a queue whose length is unknown
    # From the request itself: see queueing.pyx. Each is NEVER if it is not available.
    uint64_t last_byte  # too low if more of the request came while it waited
    uint64_t connection  # too high if the client connected early, or sent slowly
    uint64_t stamp  # X-Request-Start: wrong by as much as the proxy's clock
    bint is_complete  # it came in one piece, so `last_byte` is not too low
    # The wait that is still to come, behind requests that are already admitted.
    uint64_t on_loop, in_app


cdef inline bint has_signal(const Signals* signals, bint is_queue_trusted) noexcept:
    return (is_queue_trusted and signals.at_most != NEVER
            or signals.last_byte != NEVER or signals.stamp != NEVER)


cdef inline uint64_t estimate_delay(const Signals* signals, double excess) noexcept:
    """`excess` is the share of the load that does not fit, from 0 to 1.

    In a queue that has stood for a time t, the first request has waited about t x `excess`. With no
    sign of overload yet, a quarter is assumed: a healthy service is seldom busy for so long.
    """
    cdef double weight = max(0.25, excess)
    cdef uint64_t tick = 10 * MILLISECOND  # the kernel's ages are no finer, at worst
    cdef uint64_t waited = max(signals.at_least, <uint64_t>(weight * signals.maybe))
    cdef uint64_t ceiling = signals.last_byte if signals.is_complete else signals.connection
    if signals.connection != NEVER and signals.connection <= signals.at_most != NEVER:
        waited = max(waited, signals.connection)
    if ceiling != NEVER:
        waited = min(waited, ceiling + tick)
    if signals.last_byte != NEVER:
        waited = max(waited, min(signals.last_byte, signals.since_empty))
    if signals.stamp != NEVER and signals.stamp <= signals.at_most:
        waited = max(waited, signals.stamp)
    return waited + max(<uint64_t>(weight * signals.on_loop), signals.in_app)
