"""Learns which routes do not use a congested pool, since their requests overtake its queue.

Such a route earns an *allowance*: a number of its requests that may be in flight whatever the
queue. It halves when one does not overtake. It grows only once a *batch*, all that were in flight
at one time, has ended, since the hits of a cache prove nothing of its misses. So a route that
starts to use the pool, or to hang, adds little to it. Memory is fixed, whatever clients send.
"""

from libc.stdint cimport uint64_t

from ..base.clock cimport NEVER, SECOND


cdef enum:
    ROUTES = 256
    PATH_READ = 200  # characters

cdef struct Route:  # times are in nanoseconds
    uint64_t tag
    uint64_t in_flight, allowance
    uint64_t grows_from
    uint64_t batch_began, batch_left
    uint64_t least, best  # latencies: since the batch began, and ever


cdef inline Route new_route(uint64_t tag) noexcept:
    return Route(tag, 0, 0, 0, 0, 0, NEVER, NEVER)


cdef inline uint64_t route_tag(str method, str path) except 0:
    """A hash that skips segments with a digit, so that /orders/1 and /orders/2 are one route."""
    cdef uint64_t kept = <uint64_t>hash(method), tag = kept
    cdef bint has_digit = False
    cdef Py_UCS4 character
    for character in path[:PATH_READ]:
        if character == "/":
            tag = kept = kept if has_digit else tag
            has_digit = False
        has_digit |= "0" <= character <= "9"
        tag = (tag ^ <uint64_t>character) * 0x9E3779B97F4A7C15ULL
    return (kept if has_digit else tag) | 1


cdef inline Route* place_of(Route* routes, uint64_t tag) noexcept:
    """Where the route would be. Another may be there."""
    return &routes[(tag >> 40) % ROUTES]


cdef inline void note_queueing(Route* route, uint64_t now) noexcept:
    """A request ended in its turn, behind a queue."""
    route.allowance //= 2
    if route.allowance == 0:  # it may overtake a few long polls later, and still use the pool
        route.grows_from = now + 3 * SECOND


cdef inline void note_end(
    Route* route, uint64_t began, bint overtook, uint64_t max_wait, uint64_t now
) noexcept:
    route.in_flight -= route.in_flight > 0
    route.batch_left -= route.batch_left > 0 and began <= route.batch_began
    route.least = min(route.least, now - min(began, now))
    if route.batch_left:
        return
    route.best = min(route.best, route.least)
    if route.least > 3 * route.best + max_wait // 2:  # it has a queue of its own
        route.allowance //= 2
    elif overtook and now >= route.grows_from:
        route.allowance = max(route.allowance, 2 * route.in_flight + 16)
    route.batch_began, route.batch_left, route.least = now, route.in_flight, NEVER
