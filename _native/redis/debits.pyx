"""Debits: tokens that the host has spent without asking Redis, until Redis has been told.

They are in host memory, so any worker can send those of one that has died. A cell is
tag:62 backlog:1 flying:1 | unsent ticks,  and its `Debit` says whose they are. One swap claims the
ticks for one call, so none lands twice. A key has one call in flight at a time.

A *prompt* debit, of `exact=False`, is sent whole. A *backlog* debit was made without Redis, perhaps
long ago, so no more is sent than the host's bucket has yet to refill. If that bucket was the
host's share of a limit, its debt is first divided by the `divisor`, the number of shares.

When a set is full, a backlog debit replaces the one that would refill soonest. A prompt one fails.
"""

from ..base.atomics cimport Pair, load, load_pair, load_relaxed, store, swap, swap_pair
from ..base.clock cimport NEVER, SECOND, read_clock
from ..base.siphash cimport rehash
from ..ratelimit.bucket cimport BAN, CALENDAR, Shape
from ..ratelimit.charges cimport look_all
from ..ratelimit.rate cimport Rate
from ..shm.layout cimport DEBIT_SETS, DEBIT_WAYS, DEBITS, Debit
from ..shm.records cimport Record, index_of

cdef enum:
    FLYING = 1
    IS_BACKLOG = 2
    FLAGS = 3

cdef uint64_t LONGEST_FLIGHT = 3 * SECOND  # after which its worker is taken to have died
cdef uint64_t FRESH = SECOND  # an older prompt debit counts as backlog


cdef inline const Shape* _shape(const Charge* charge) noexcept:
    """The limit's own shape, even if the charge has a share of it."""
    return &(<Rate>charge.rate).shape


cdef inline uint64_t _deepest(const Charge* charge) noexcept:
    return _shape(charge).deepest * _shape(charge).ticks_per_ns


cdef inline uint64_t _refilled_at(const Charge* charge, uint64_t ticks) noexcept:
    """When a debit of this size ceases to matter."""
    cdef const Shape* shape = _shape(charge)
    if shape.kind == CALENDAR:
        return charge.ends
    return charge.at + min(
        ticks, shape.deepest if shape.kind == BAN else shape.capacity) // shape.ticks_per_ns


cdef inline uint64_t _tag_of(uint64_t digest, uint64_t count, uint64_t burst) noexcept:
    """Ticks depend on the setting, so each setting of a bucket has a cell of its own."""
    return rehash(rehash(digest, count), burst) & ~<uint64_t>FLAGS | 4


cdef inline uint64_t _tag(const Charge* charge) noexcept:
    return _tag_of(charge.digest, (<Rate>charge.rate).count, _shape(charge).burst)


cdef inline bint _has_tag(Pair cell, uint64_t tag) noexcept nogil:
    return cell.head & ~<uint64_t>FLAGS == tag


cdef inline size_t _first_way(const Charge* charge) noexcept nogil:
    return (charge.digest >> 20) % DEBIT_SETS * DEBIT_WAYS


cdef inline size_t _find(Extension* extension, const Charge* charge, uint64_t tag) noexcept nogil:
    """The index of the key's cell, or DEBITS."""
    cdef size_t index, first = _first_way(charge)
    for index in range(first, first + DEBIT_WAYS):
        if load_relaxed(&extension.debit_cells[index].head) & ~<uint64_t>FLAGS == tag:
            return index
    return DEBITS


cdef inline bint _is_within(uint64_t span, uint64_t then, uint64_t now) noexcept nogil:
    """Either way round: another worker may have read the clock after we did."""
    return now - then + span <= 2 * span


cdef inline bint _is_flying(Pair cell, const Debit* debit, uint64_t now) noexcept nogil:
    return cell.head & FLYING and _is_within(LONGEST_FLIGHT, load(&debit.sent_at), now)


cdef void mark_set(Extension* extension, size_t index, uint64_t head) noexcept nogil:
    """Mark the set of a cell that has this head, so that a batch comes to it."""
    cdef size_t number = index // DEBIT_WAYS
    cdef uint64_t* word = &extension.has_debits[head & IS_BACKLOG != 0][number // 64]
    cdef uint64_t bit = 1ULL << number % 64, seen = load(word)
    while not (seen & bit or swap(word, seen, seen | bit)):
        seen = load(word)


cdef size_t _find_room(
    Extension* extension, const Charge* charge, uint64_t worth, Pair* found
) noexcept nogil:
    """A free cell, or else a backlog debit that refills before `worth`, or else DEBITS."""
    cdef size_t index, first = _first_way(charge), best = DEBITS
    cdef Pair seen
    cdef Debit* debit
    cdef bint is_junk
    for index in range(first, first + DEBIT_WAYS):
        found[0] = extension.debit_cells[index]  # if this reading is torn, the swap will fail
        if not (found.tail or found.head & FLYING):
            return index
    for index in range(first, first + DEBIT_WAYS):
        seen, debit = load_pair(&extension.debit_cells[index]), &extension.debits[index]
        if _is_flying(seen, debit, charge.at):
            continue
        is_junk = debit.added_at > charge.at + LONGEST_FLIGHT
        if seen.tail == 0 or is_junk or debit.refilled_at + FRESH < charge.at:
            found[0] = seen
            return index
        if seen.head & IS_BACKLOG and debit.refilled_at < worth:
            best, worth, found[0] = index, debit.refilled_at, seen
    return best


cdef bint add_debit(
    Attachment attachment, const Charge* charge, uint64_t ticks, uint64_t divisor, uint64_t most
) noexcept:
    """Note a debit, unless there is no room or the key would have over `most` unacknowledged."""
    cdef Extension* extension = attachment.host.extension
    cdef const Shape* shape = _shape(charge)
    cdef uint64_t tag = _tag(charge), now = charge.at, head, unsent, flying, worth
    cdef size_t index
    cdef Pair seen
    cdef Debit* debit
    while True:
        head, unsent, flying = tag | (IS_BACKLOG if divisor else 0), ticks, 0
        index = _find(extension, charge, tag)
        if index == DEBITS:
            worth = _refilled_at(charge, ticks) if divisor else 0
            index = _find_room(extension, charge, worth, &seen)
            if index == DEBITS:
                return False
        else:
            seen = load_pair(&extension.debit_cells[index])
            if not _has_tag(seen, tag):
                continue
            head |= seen.head & (FLAGS if seen.tail else FLYING)
            unsent += min(seen.tail, _deepest(charge))
            if _is_flying(seen, &extension.debits[index], now):
                flying = min(load(&extension.debits[index].flying), _deepest(charge))
        if unsent + flying > most:
            return False
        debit = &extension.debits[index]
        debit.added_at = now  # first, so that a cell with no description yet is not taken for junk
        debit.refilled_at = _refilled_at(charge, unsent)
        if swap_pair(&extension.debit_cells[index], seen, head, unsent):
            break
    debit.record, debit.kind, debit.key = index_of(<Record>charge.record), shape.kind, charge.key
    debit.count, debit.period, debit.burst = (<Rate>charge.rate).count, shape.period, shape.burst
    if divisor or not head & IS_BACKLOG:
        debit.divisor = divisor
    mark_set(extension, index, head)
    return True


cdef bint cancel_debit(Attachment attachment, const Charge* charge, uint64_t ticks) noexcept:
    """Take back a debit, if that much is still unsent."""
    cdef Extension* extension = attachment.host.extension
    cdef uint64_t tag = _tag(charge)
    cdef size_t index = _find(extension, charge, tag)
    cdef Pair seen
    while index != DEBITS:
        seen = load_pair(&extension.debit_cells[index])
        if not _has_tag(seen, tag) or seen.tail < ticks:
            break
        if swap_pair(&extension.debit_cells[index], seen, seen.head, seen.tail - ticks):
            return True
    return False


cdef bint has_debit(Attachment attachment, const Charge* charge) noexcept:
    """Whether the host has spent tokens of this key that Redis has not acknowledged."""
    cdef Extension* extension = attachment.host.extension
    cdef size_t index = _find(extension, charge, _tag(charge))
    cdef Pair seen
    if index == DEBITS:
        return False
    seen = load_pair(&extension.debit_cells[index])
    return seen.tail != 0 or _is_flying(seen, &extension.debits[index], charge.at)


cdef inline uint64_t _divisor(Pair cell, const Debit* debit, uint64_t now) noexcept nogil:
    if cell.head & IS_BACKLOG or not _is_within(FRESH, debit.added_at, now):
        return max(debit.divisor, 1)
    return 0


cdef uint64_t _local_debt(Attachment attachment, const Charge* charge) noexcept:
    cdef Charge local = charge[0]
    local.shape = _shape(charge)
    look_all(&attachment.host.table, attachment.clock, &local, 1)
    return local.debt


cdef uint64_t _unrefilled(
    Attachment attachment, const Charge* charge, uint64_t ticks, uint64_t divisor
) noexcept:
    """How many of the unsent ticks are still to be sent."""
    if divisor == 0 or ticks == 0:
        return min(ticks, _deepest(charge))
    return min(ticks, _local_debt(attachment, charge) // divisor)


cdef bint _has_other_backlog(Extension* extension, const Charge* charge, uint64_t tag) noexcept:
    """Whether the bucket has an unsent backlog debit from another setting."""
    cdef size_t index, first = _first_way(charge)
    cdef Pair seen
    cdef Debit* debit
    for index in range(first, first + DEBIT_WAYS):
        seen, debit = extension.debit_cells[index], &extension.debits[index]
        if (seen.tail and seen.head & IS_BACKLOG and not _has_tag(seen, tag)
                and _has_tag(seen, _tag_of(charge.digest, debit.count, debit.burst))):
            return True
    return False


cdef uint64_t unacknowledged(Attachment attachment, const Charge* charge) noexcept:
    """The ticks to add to a debt that Redis has reported, before it replaces the host's.

    The host's debt is the measure of a backlog. So this first drops what has refilled, and it does
    not let that debt fall while another setting's backlog is unsent.
    """
    cdef Extension* extension = attachment.host.extension
    cdef uint64_t tag = _tag(charge), ticks = 0, unsent, flying, debt
    cdef size_t index = _find(extension, charge, tag)
    cdef Pair seen
    cdef Debit* debit
    while index != DEBITS:
        seen, debit = load_pair(&extension.debit_cells[index]), &extension.debits[index]
        if not _has_tag(seen, tag):
            break
        unsent = _unrefilled(attachment, charge, seen.tail, _divisor(seen, debit, charge.at))
        if unsent == seen.tail or swap_pair(&extension.debit_cells[index], seen, seen.head, unsent):
            debit.divisor = min(debit.divisor, 1)
            flying = load(&debit.flying) if _is_flying(seen, debit, charge.at) else 0
            ticks = unsent + min(flying, _deepest(charge))
            break
    if _has_other_backlog(extension, charge, tag):
        debt = _local_debt(attachment, charge)
        ticks = max(ticks, debt - min(debt, charge.debt))
    return ticks


cdef Claim claim_listed(Attachment attachment, size_t index, const Charge* charge) noexcept:
    """Claim a cell's debit. `charge` is made from its description, or NULL if that is unusable."""
    cdef Extension* extension = attachment.host.extension
    cdef Pair* cell = &extension.debit_cells[index]
    cdef Debit* debit = &extension.debits[index]
    cdef uint64_t now = read_clock(attachment.clock), tag = 0 if charge == NULL else _tag(charge)
    cdef Claim claim = Claim(index, 0, 0)
    cdef Pair seen = load_pair(cell)
    while seen.tail:
        if charge == NULL or not _has_tag(seen, tag):
            # It is being described; or else it is junk, or its rule has been reset.
            if _is_within(FRESH, debit.added_at, now) or not swap_pair(cell, seen, 0, 0):
                mark_set(extension, index, seen.head)
            break
        if _is_flying(seen, debit, now):
            mark_set(extension, index, seen.head)
            break
        claim.divisor = _divisor(seen, debit, now)
        claim.ticks = _unrefilled(attachment, charge, seen.tail, claim.divisor)
        store(&debit.flying, claim.ticks)
        store(&debit.sent_at, now)
        if swap_pair(cell, seen, tag | (FLYING if claim.ticks else 0), 0):
            return claim
        seen = load_pair(cell)
    return Claim(index, 0, 0)


cdef Claim claim_debit(Attachment attachment, const Charge* charge) noexcept:
    """Claim the key's unsent debit, if it has one and no call is carrying an earlier one."""
    cdef size_t index = _find(attachment.host.extension, charge, _tag(charge))
    return Claim(0, 0, 0) if index == DEBITS else claim_listed(attachment, index, charge)


cdef void end_claim(
    Attachment attachment, const Charge* charge, Claim claim, bint may_have_landed
) noexcept:
    """End a call's claim. If the call certainly did not run, its debit is unsent again."""
    cdef Pair* cell = &attachment.host.extension.debit_cells[claim.index]
    cdef Pair seen
    if claim.ticks == 0:
        return
    seen = load_pair(cell)
    while _has_tag(seen, _tag(charge)) and not swap_pair(
            cell, seen, seen.head & ~<uint64_t>FLYING, seen.tail):
        seen = load_pair(cell)
    if not may_have_landed:
        add_debit(attachment, charge, claim.ticks, max(claim.divisor, 1), NEVER)


cdef bint is_listed(Extension* extension, size_t index, Kind kind) noexcept nogil:
    """Whether a cell has an unsent debit of this kind."""
    cdef Pair seen = load_pair(&extension.debit_cells[index])
    return seen.tail != 0 and (seen.head & IS_BACKLOG != 0) == (kind == BACKLOG)


cdef size_t take_marked_set(
    Extension* extension, Kind kind, size_t start, size_t end
) noexcept nogil:
    """Unmark the first marked set from `start` up to `end`, and return its number; or `end`."""
    cdef uint64_t* word
    cdef uint64_t seen
    while start < end:
        word = &extension.has_debits[<int>kind][start // 64]
        seen = load(word)
        if seen >> start % 64 == 0:
            start = (start | 63) + 1
        elif not seen >> start % 64 & 1:
            start += 1
        elif swap(word, seen, seen & ~(1ULL << start % 64)):
            return start
    return end


cdef bint has_marked_set(Extension* extension, Kind kind) noexcept nogil:
    cdef size_t i
    for i in range(DEBIT_SETS // 64):
        if load(&extension.has_debits[<int>kind][i]):
            return True
    return False
