"""How other hosts' votes and operators' overrides change a breaker's state, as pure functions.

shm/layout.pxd defines the states, and the flags VOTING, FOLLOWING and FORCED that say why.

A breaker that closes on its own probes *overrules* the votes cast so far, and only further
ones count towards a quorum. So a healthy host follows a failing zone once, for `recovery` at most;
and since followers do not vote, hosts cannot keep each other open.
"""

from libc.stdint cimport uint64_t

from ..base.clock cimport SECOND, read_clock
from ..shm.layout cimport (
    CLOSED, FOLLOWING, FORCED, HALF_OPEN, OPEN, STATE_MASK, VOTING, Circuit, Memory,
)


cdef enum:
    STAY = 32  # no transition
    VOTE_LIFE = 3  # times `recovery`, from the last failure


cdef struct Fleet:
    uint64_t votes  # of other hosts
    uint64_t overruled
    uint64_t hosts
    uint64_t quorum  # 0 for the default


cdef inline Fleet read_fleet(
    const Memory* memory, const Circuit* circuit, uint64_t quorum
) noexcept nogil:
    """Read the votes that the elected worker last got from ZooKeeper or Redis."""
    cdef Fleet fleet
    fleet.votes = circuit.votes
    fleet.overruled = circuit.overruled
    fleet.hosts = memory.control.hosts
    fleet.quorum = quorum
    if fleet.votes and memory.control.connected_until - read_clock(NULL) > 60 * SECOND:
        fleet.votes = 0  # the fleet's store or the elected worker is unavailable
    return fleet


cdef inline bint has_quorum(Fleet fleet) noexcept nogil:
    cdef uint64_t needed = fleet.quorum or max(<uint64_t>2, fleet.hosts // 2 + 1)
    return fleet.votes - min(fleet.votes, fleet.overruled) >= needed


cdef inline uint64_t next_state(
    uint64_t flags, bint recovered, Fleet fleet, uint64_t forced
) noexcept nogil:
    """Return the state that time, votes or an override lead to, or STAY.

    `forced` is FORCED with a state, or 0. `recovered` says that `recovery` has passed.
    """
    cdef uint64_t state = flags & STATE_MASK
    if forced:
        return STAY if flags == forced else forced
    if flags & FORCED or state > HALF_OPEN:  # released, or corrupt
        return CLOSED
    if state == CLOSED and has_quorum(fleet):
        return OPEN | FOLLOWING
    if state == OPEN and (recovered or flags & FOLLOWING and not has_quorum(fleet)):
        return HALF_OPEN | flags & VOTING
    return STAY


cdef inline uint64_t after_failure(uint64_t flags) noexcept nogil:
    """Return the state to move to when the breaker's own results open it."""
    return OPEN | (VOTING if flags & STATE_MASK == CLOSED else flags & VOTING)
