"""Bans: a key that a rule has refused too often is refused for a while, whatever its tokens.

A ban is one more bucket of its key, which each request looks at beside the others. So it is cached,
written back, reset and sent to Redis as they are, and in the same call.

A *strike* is a refusal for the rate. Strikes are the host's own. To ban at the Nth, the last N - 1
are kept in a ring of entries, each of which expires a ban's length after its strike. One more
entry counts them, and says which is next.
"""

from ..base.clock cimport read_clock
from ..base.siphash cimport rehash
from ..shm.entry cimport encode_count, expiry_of_count, is_junk, number_of
from ..shm.layout cimport BANS
from ..shm.records cimport tally
from ..shm.table cimport Spot, Table, find, write_entry
from .charges cimport LOCAL, STRIKES_SALT, prepare
from .rate cimport ban_rate


cdef void prepare_ban(Charge* charge, Record record, uint64_t key) noexcept:
    prepare(charge, record, ban_rate(), key, 1, LOCAL, True)
    charge.listed = False


cdef uint64_t _advance(
    const Charge* charge, uint64_t place, uint64_t ring, uint64_t length
) noexcept:
    """Count in one of a ban's entries, and return its last number; 0 if it had expired.

    The number goes up to twice `ring`, and then round its upper half.
    """
    cdef Record record = <Record>charge.record
    cdef Table* table = &record.host.table
    cdef uint64_t digest = rehash(rehash(charge.digest, STRIKES_SALT), place), now, last, number
    cdef Spot spot
    cdef bint found
    while True:
        found, now, last = find(table, digest, &spot), read_clock(record.attachment.clock), 0
        if found and expiry_of_count(spot.seen) > now and not is_junk(spot.seen, now):
            last = number_of(spot.seen)
        number = last + 1 if last + 1 < 2 * ring else ring
        if not (found or length) or write_entry(
                table, digest, &spot if found else NULL,
                encode_count(digest, charge.owner, number, now + length), now):
            return last


cdef void forget_strikes(const Charge* charge) noexcept:
    _advance(charge, 0, 0, 0)


cdef bint _is_last_strike(const Charge* charge, Ban ban) noexcept:
    cdef uint64_t ring = ban.after - 1, earlier
    if ring == 0:
        return True
    earlier = _advance(charge, 0, ring, ban.length)
    return _advance(charge, 1 + earlier % ring, 1, ban.length) and earlier >= ring


cdef bint note_strike(
    Store store, Ban ban, Charge* charges, size_t count, bint is_excused
) except -1:
    """Count a refusal of one key's charges, of which the last is its ban's. Perhaps begin the ban.

    Under a ban, the other charges are made to show no tokens until it ends. Return whether the key
    was banned before this refusal. One that `is_excused` is not counted.
    """
    cdef Charge* own = &charges[count - 1]
    cdef bint was_banned = own.delay != 0
    cdef size_t i
    if not (was_banned or is_excused) and _is_last_strike(own, ban):
        forget_strikes(own)
        own.debt = own.delay = ban.length
        store.impose(own)
        tally(<Record>own.record, BANS)
    for i in range(count - 1 if own.delay else 0):
        charges[i].debt = max(charges[i].debt, charges[i].shape.capacity)
        charges[i].delay = max(charges[i].delay, own.delay)
    return was_banned
