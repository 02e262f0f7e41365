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
    uint64_t at_most  # this and `since_empty` are NEVER if no queue is visible
    uint64_t likely  # a low estimate
    uint64_t uncounted  # for how long a queue of unknown length has stood
    uint64_t by_connections  # a bound on those two guesses, from the number of open connections
    # From the request itself: see queueing.pyx. Each is NEVER if it is not available.
    uint64_t last_byte  # too low if more of the request came while it waited
    uint64_t connection  # too high if the client connected early, or sent slowly
    uint64_t stamp  # X-Request-Start: wrong by as much as the proxy's clock
    bint is_complete  # it came in one piece, so `last_byte` is not too low
    # The wait that is still to come, behind requests that are already admitted.
    uint64_t on_loop, in_app


cdef inline uint64_t time_waited(const Signals* signals, double pressure, double excess) noexcept:
    """Guesses count for little until `pressure` (demand.pxd) shows that the overload is real.

    If a share `excess` of the load does not fit, the first request of a queue that has stood for a
    time t has waited up to t x `excess`. Shedding on such a guess empties the queue, and workers
    then idle until the next arrival. So the guess is kept low, the more so the rarer arrivals are.
    """
    cdef double weight = max(0.25, pressure * excess * excess / 2)
    cdef uint64_t waited = max(signals.likely, <uint64_t>(weight * signals.uncounted))
    cdef uint64_t coarse = 10 * MILLISECOND  # the kernel's ages may be off by this much
    cdef uint64_t ceiling = signals.last_byte if signals.is_complete else signals.connection
    waited = min(waited, signals.by_connections)
    if signals.at_most != NEVER and signals.connection <= signals.at_most + coarse:
        waited = max(waited, min(signals.connection, signals.at_most))
    if ceiling != NEVER:
        waited = min(waited, ceiling + coarse)
    if signals.last_byte != NEVER:
        waited = max(waited, min(signals.last_byte, signals.since_empty))
    if signals.stamp != NEVER and signals.stamp <= signals.at_most:
        waited = max(waited, signals.stamp)
    return waited


cdef inline uint64_t estimate_delay(
    const Signals* signals, double pressure, double excess
) noexcept:
    """The wait so far, and the wait to come."""
    return time_waited(signals, pressure, excess) + max(
        <uint64_t>(max(0.5, pressure) * signals.on_loop), signals.in_app)
