"""Decides how long each rank of request may wait, as pure functions of recent demand.

A request's *rank* is its priority and then its client's standing: heavy, newcomer or regular. While
nothing is shed, every rank may wait for all of `max_wait`, so a burst that clears loses nothing.
Once a rank is being shed, a long queue adds only delay, so its allowed wait is cut: to two fifths
for the highest rank that is asking, and to one fifth below that. The queue then stays short enough
for the higher ranks. If those are shed too, the ranks below them get only an empty queue.
"""

from libc.math cimport exp
from libc.stdint cimport uint64_t

from ..base.clock cimport MILLISECOND, SECOND
from ..shm.layout cimport RANKS, Demand


cdef enum Priority:
    LOW = -1
    NORMAL
    HIGH
    UNSET

cdef enum Standing:
    HEAVY = -2
    NEWCOMER
    REGULAR


cdef inline int rank_of(int priority, int standing) noexcept:
    return 3 * (priority - <int>LOW) + standing - <int>HEAVY


cdef inline void decay(Demand* demand, uint64_t now, uint64_t max_wait) noexcept:
    """Age the counts, which fall to 1/e in four times `max_wait`, or half a second at least."""
    cdef double factor
    cdef int rank
    # `now` may be behind the counts: it is a request's arrival, and its callables have run since.
    if now - demand.decayed_at >= 10 * MILLISECOND and demand.decayed_at - now > 60 * SECOND:
        factor = exp(-<double>(now - demand.decayed_at) / max(4 * max_wait, 500 * MILLISECOND))
        demand.decayed_at = now
        for rank in range(RANKS):
            if 0 <= demand.shed[rank] <= 2 * demand.asked[rank] < 1e12:
                demand.asked[rank] *= factor
                demand.shed[rank] *= factor
            else:  # junk in the state file
                demand.asked[rank] = demand.shed[rank] = 0


cdef inline void note_request(Demand* demand, int rank, bint is_shed) noexcept:
    demand.asked[rank] += 1
    demand.shed[rank] += is_shed


cdef inline double pressure(const Demand* demand, int rank) noexcept:
    """From 0, if up to two of the rank's requests were shed, to 1 if a quarter of them were."""
    return min(1, 4 * (demand.shed[rank] - 2) / demand.asked[rank]) if demand.shed[rank] > 2 else 0


cdef inline double _cut_wait(const Demand* demand, int rank) noexcept:
    cdef double share = 1, floor = 0.4
    cdef int higher
    for higher in range(rank + 1, RANKS):
        if demand.asked[higher] > 0.5:
            floor = 0.2
            share = min(share, 1 - pressure(demand, higher))
    return max(0.04, min(share, 1 - (1 - floor) * pressure(demand, rank)))


cdef inline double allowed_wait(const Demand* demand, int rank) noexcept:
    """The share of `max_wait` that a request of this rank may wait."""
    cdef double served = 0
    cdef int other
    if rank % 3 == rank_of(LOW, NEWCOMER):
        for other in range(rank - 1, rank + 2):
            served += demand.asked[other] - demand.shed[other]
        if demand.asked[rank] - demand.shed[rank] < 0.06 * served:  # newcomers keep 5%
            return min(1, 2 * _cut_wait(demand, rank + 1))
    return _cut_wait(demand, rank)


cdef inline double pressure_from(const Demand* demand, int rank) noexcept:
    """The greatest `pressure` of this rank and those above it."""
    cdef double greatest = 0
    for rank in range(rank, RANKS):
        greatest = max(greatest, pressure(demand, rank))
    return greatest


cdef inline double excess(const Demand* demand) noexcept:
    """The share of all requests that is being shed."""
    cdef double asked = 0, shed = 0
    cdef int rank
    for rank in range(RANKS):
        asked += demand.asked[rank]
        shed += demand.shed[rank]
    return shed / max(asked, 1)
