"""Leases: tokens that Redis has already debited, held in host memory to be spent at native speed.

A lease holds a few *batches*,  tag:20 tokens:26 lead:18 | expiry.  A batch from a drained bucket
is a reservation: its tokens come due one by one, the last `lead` microseconds into the batch's
life. Due times count from the reply and the expiry from the call, so no token is spent early, or
over 250 ms late. The fleet's bound rests on that alone. The rest only decides how much to lease.

Tokens that expire are lost to other hosts, so a lease may hold only its *allowance*: what its
requests have earned (see `_earned`), less the tokens that expired. While the bucket is nearly full
nobody can be hurt, and it may hold more. The numbers here are tuned with benchmarks/simulation.
"""

from libc.math cimport sqrt

from ..base.atomics cimport Pair, load, load_pair, store, swap, swap_pair
from ..ratelimit.bucket cimport ROLLING, Shape, tokens_left
from ..ratelimit.charges cimport LEASED, lacks_tokens
from ..base.clock cimport MILLISECOND, NEVER, SECOND, divide_up
from ..shm.layout cimport BATCHES, LEASE_WAYS, LEASES


cdef extern from *:
    const uint64_t LIFE "250000000ULL"
    const uint64_t WINDOW "200000000ULL"  # over which demand is counted
    const uint64_t TOKENS_MASK "(0x3FFFFFFULL << 18)"
    const uint64_t TAG_MASK "(~0ULL << 44)"

cdef enum:
    TOKENS_SHIFT = 18
    LEAD_MASK = 0x3FFFF
    MAX_TOKENS = 0x1FFFFFF
    PARTS = 320  # of a token, in an allowance
    BUSY = 32  # requests in a window


cdef inline uint64_t _cost(const Charge* charge) noexcept nogil:
    """The charge in whole tokens; 0 if it is never leased, as for rates under 100 a second."""
    cdef const Shape* shape = charge.shape
    cdef uint64_t tick_rate = shape.ticks_per_ns * MILLISECOND
    if shape.token > 10 * tick_rate or charge.price > 50 * tick_rate or shape.kind != ROLLING:
        return 0
    if charge.price == shape.token:
        return 1
    if charge.price % shape.token or charge.price // shape.token > MAX_TOKENS:
        return 0
    return charge.price // shape.token


cdef inline uint64_t _hosts(Memory* memory) noexcept nogil:
    return max(<uint64_t>1, load(&memory.redis.hosts))


cdef inline Lease* _ways(Memory* memory, const Charge* charge) noexcept nogil:
    return &memory.leases[charge.digest % (LEASES // LEASE_WAYS) * LEASE_WAYS]


cdef Lease* find_lease(Memory* memory, const Charge* charge) noexcept nogil:
    cdef Lease* ways = _ways(memory, charge)
    cdef size_t way
    if _cost(charge):
        for way in range(LEASE_WAYS):
            if ways[way].digest == charge.digest:
                return &ways[way]
    return NULL


cdef inline uint64_t _tokens(Pair batch) noexcept nogil:
    return (batch.head & TOKENS_MASK) >> TOKENS_SHIFT


cdef inline uint64_t _live_tokens(Pair batch, uint64_t digest, uint64_t now) noexcept nogil:
    if (batch.head ^ digest) & TAG_MASK or not now < batch.tail <= now + 2 * SECOND:
        return 0
    return _tokens(batch)


cdef inline uint64_t _until_due(
    const Shape* shape, Pair batch, uint64_t cost, uint64_t now
) noexcept nogil:
    cdef uint64_t last = batch.tail - LIFE + (batch.head & LEAD_MASK) * 1000
    if last <= now:
        return 0
    return last - now - min(last - now, (_tokens(batch) - cost) * shape.token // shape.ticks_per_ns)


cdef bint spend(Lease* lease, Charge* charge) noexcept nogil:
    """Take from the batch that expires first, if due in time. False if none has the tokens."""
    cdef uint64_t cost = _cost(charge)
    cdef Pair seen, first
    cdef size_t i, best
    while True:
        best = BATCHES
        first.head, first.tail = 0, NEVER
        for i in range(BATCHES):
            seen = lease.batches[i]  # if this reading is torn, the swap will fail
            if _live_tokens(seen, charge.digest, charge.at) >= cost and seen.tail < first.tail:
                best, first = i, seen
        if best == BATCHES:
            return False
        charge.delay = _until_due(charge.shape, first, cost, charge.at)
        if lacks_tokens(charge):
            return True
        if swap_pair(&lease.batches[best], first, first.head - (cost << TOKENS_SHIFT), first.tail):
            charge.taken = True
            charge.source = LEASED
            charge.extra = first.tail
            return True


cdef bint put_back(Memory* memory, const Charge* charge) noexcept nogil:
    """Return tokens to their batch, if that is still there and still good."""
    cdef Lease* lease = find_lease(memory, charge)
    cdef Pair seen
    cdef size_t i
    if lease == NULL or charge.extra <= charge.at:
        return False
    for i in range(BATCHES):
        seen = load_pair(&lease.batches[i])
        while seen.tail == charge.extra and (seen.head ^ charge.digest) & TAG_MASK == 0:
            if swap_pair(&lease.batches[i], seen,
                         seen.head + (_cost(charge) << TOKENS_SHIFT), seen.tail):
                return True
            seen = load_pair(&lease.batches[i])
    return False


cdef uint64_t unspent(Lease* lease, uint64_t now) noexcept nogil:
    cdef uint64_t total = 0
    cdef size_t i
    for i in range(BATCHES):
        total += _live_tokens(lease.batches[i], lease.digest, now)
    return total


cdef inline uint64_t _time_left(Lease* lease, uint64_t now) noexcept nogil:
    """Nanoseconds until the last batch expires."""
    cdef uint64_t last = now
    cdef Pair seen
    cdef size_t i
    for i in range(BATCHES):
        seen = lease.batches[i]
        if _live_tokens(seen, lease.digest, now):
            last = max(last, seen.tail)
    return last - now


cdef inline uint64_t _demand(Lease* lease, uint64_t now) noexcept nogil:
    """Tokens asked for in about the last window."""
    cdef bint is_recent = now - lease.since + WINDOW < 3 * WINDOW
    return max(lease.demand, lease.previous_demand) if is_recent else 0


cdef Lease* _allocate(Memory* memory, const Charge* charge) noexcept nogil:
    """Give a key the idlest key's lease, so that a flood of new keys evicts no busy one."""
    cdef Lease* ways = _ways(memory, charge)
    cdef Lease* lease = ways
    cdef size_t way
    for way in range(LEASE_WAYS):
        if _demand(&ways[way], charge.at) < _demand(lease, charge.at):
            lease = &ways[way]
    if _demand(lease, charge.at) >= BUSY:
        return NULL
    lease.digest = charge.digest
    lease.since = charge.at
    lease.demand = lease.previous_demand = lease.allowance = lease.renewing = lease.ahead = 0
    return lease


cdef inline bint _has_room(Lease* lease, uint64_t now) noexcept nogil:
    """Clear expired batches, and say whether a new one fits. None does until all have begun."""
    cdef bint room = False
    cdef Pair seen
    cdef size_t i
    for i in range(BATCHES):
        seen = load_pair(&lease.batches[i])
        if _live_tokens(seen, lease.digest, now):
            if seen.tail > now + LIFE:
                return False
            continue
        room = True
        if _tokens(seen) and swap_pair(&lease.batches[i], seen, 0, 0):
            if (seen.head ^ lease.digest) & TAG_MASK == 0:
                lease.allowance -= min(lease.allowance, _tokens(seen) * PARTS)
    return room


cdef inline uint64_t _earned(
    Memory* memory, Lease* lease, const Charge* charge, uint64_t demand, bint served
) noexcept nogil:
    """The parts that a request adds to the allowance, for each of its tokens.

    With tokens in the bucket, a tenth: a client well under its limit never loses enough to be
    refused. On a drained bucket only a reservation gets a turn, so it is more for a host that will
    use one, or that asks for so little of its share that what it wastes does not matter.
    """
    cdef uint64_t cost = _cost(charge), share
    if served and not lease.ahead:
        return PARTS // 10
    share = WINDOW * charge.shape.ticks_per_ns // charge.shape.token // _hosts(memory)
    if served:
        return min(
            <uint64_t>PARTS,
            PARTS * max(share // 6, min(demand, 3 * cost)) // max(demand, BUSY * cost))
    return min(<uint64_t>2 * PARTS, PARTS * max(share, demand) // (BUSY * cost))


cdef inline uint64_t _allowance(
    Memory* memory, Lease* lease, const Charge* charge, uint64_t demand
) noexcept nogil:
    """The most tokens that the lease may hold."""
    cdef uint64_t left = tokens_left(charge.shape, charge.debt), spare = 0
    cdef uint64_t reserve = charge.shape.burst - charge.shape.burst // 4
    if demand >= BUSY * _cost(charge) and left > reserve:
        spare = (left - reserve) // _hosts(memory)
    return max(lease.allowance // PARTS, spare)


cdef uint64_t note_demand(
    Memory* memory, const Charge* charge, bint served, uint64_t timeout
) noexcept nogil:
    """Count a request. If the lease should now be renewed, and by this worker, say by how much.

    The amount is in multiples of the charge's price.
    """
    cdef uint64_t cost = _cost(charge), now = charge.at, demand, low, high, margin, stock, renewing
    cdef Lease* lease
    if cost == 0:
        return 0
    lease = find_lease(memory, charge)
    if lease == NULL:
        lease = _allocate(memory, charge)
        if lease == NULL:
            return 0
    if now - lease.since + WINDOW >= 2 * WINDOW:
        lease.previous_demand = lease.demand if now - lease.since < 2 * WINDOW else 0
        lease.demand = 0
        lease.since = now
    lease.demand += cost
    demand = min(_demand(lease, now), <uint64_t>MAX_TOKENS)
    # Renew when the stock would just last until the next batch begins; then buy 125 ms more.
    low = demand * (min(lease.ahead, SECOND) + 60 * MILLISECOND) // WINDOW
    high = low + demand * 5 // 8
    if lease.ahead:  # running out now means being refused, so allow for random bursts
        margin = min(demand // 2, 2 * <uint64_t>sqrt(low * cost))
        low += margin
        high += margin + cost
    lease.allowance = min(
        lease.allowance + cost * _earned(memory, lease, charge, demand, served),
        (high + 2 * cost) * PARTS * (2 if lease.ahead else 1))
    stock = min(unspent(lease, now), divide_up(demand * _time_left(lease, now), WINDOW))
    renewing = load(&lease.renewing)
    if stock > low or now < renewing <= now + timeout + SECOND or not _has_room(lease, now):
        return 0
    high = min(high if served else max(high, cost), _allowance(memory, lease, charge, demand))
    # A lease of one saves no call, but on a drained bucket it is the only way to get a turn.
    if high < stock + stock // 2 + cost * (2 if served and not lease.ahead else 1):
        return 0
    if not swap(&lease.renewing, renewing, now + timeout):
        return 0
    high = min(high - stock, demand * LIFE // WINDOW + 3 * cost)  # what a batch lives to serve
    return min(high, <uint64_t>MAX_TOKENS) // cost


cdef void install(Memory* memory, const Charge* charge, uint64_t sent_at) noexcept nogil:
    """Store what Redis granted as a batch: `extra` times the charge's price."""
    cdef Lease* lease = find_lease(memory, charge)
    cdef const Shape* shape = charge.shape
    cdef uint64_t owed = charge.debt - min(charge.debt, shape.capacity)
    cdef uint64_t last = divide_up(owed, shape.ticks_per_ns), first, lead
    cdef Pair seen
    cdef size_t i
    if lease == NULL:
        return
    lease.ahead = last
    if charge.extra == 0:  # others have reserved the next second
        store(&lease.renewing, charge.at + SECOND // 2)
        return
    first = (owed - min(owed, charge.extra * charge.price - shape.token)) // shape.ticks_per_ns
    lead = divide_up(charge.at + last - (sent_at + first), 1000) if owed else 0
    for i in range(BATCHES):
        seen = load_pair(&lease.batches[i])
        if lead <= LEAD_MASK and not _live_tokens(seen, charge.digest, charge.at) and swap_pair(
                &lease.batches[i], seen,
                charge.digest & TAG_MASK | charge.extra * _cost(charge) << TOKENS_SHIFT | lead,
                sent_at + first + LIFE):
            break
    store(&lease.renewing, 0)
