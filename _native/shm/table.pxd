from libc.stdint cimport uint64_t

from ..base.atomics cimport Pair, load_pair, load_relaxed, prefetch, swap_pair
from .entry cimport TAG_SHIFT, span_of
from .layout cimport WAYS, Extension, KeySet, Memory, keep_file
from .mapping cimport Mapping
from ..base.siphash cimport rehash


cdef enum:
    CHOICES = 2 * WAYS
    GROUPS = 32


cdef struct Sample:  # which groups of entries fill the table: see eviction.pxd
    uint64_t groups[GROUPS]
    uint64_t sizes[GROUPS]
    uint64_t count
    uint64_t buckets, most_buckets, most_counts  # all buckets; the largest group of each kind
    uint64_t uses_left


cdef struct Table:
    Memory* memory
    Extension* extension
    Mapping* mapping
    uint64_t last_worker_id  # its value when a check last found no worker of release 0.1
    KeySet* sets
    uint64_t half  # sets in each half of the table
    uint64_t max_keys
    Sample sample


cdef struct Spot:  # where an entry is, and what it held when it was read
    KeySet* keys
    size_t way
    Pair seen


cdef inline void locate(Table* table, uint64_t digest, KeySet** sets) noexcept nogil:
    sets[0] = table.sets + ((digest >> 32) * table.half >> 32)
    sets[1] = table.sets + table.half + ((rehash(digest, 0) >> 32) * table.half >> 32)


cdef inline void fetch_sets(Table* table, uint64_t digest) noexcept nogil:
    """Start loading a key's two sets. Each line would otherwise wait for memory in its turn."""
    cdef KeySet* sets[2]
    cdef size_t i
    locate(table, digest, sets)
    for i in range(2):
        prefetch(sets[i])
        prefetch(<char*>sets[i] + 64)
        prefetch(<char*>sets[i] + 128)


cdef inline bint is_tagged(uint64_t head, uint64_t digest) noexcept nogil:
    return (head ^ digest << TAG_SHIFT) >> TAG_SHIFT == 0


cdef inline bint find(Table* table, uint64_t digest, Spot* spot) noexcept nogil:
    cdef KeySet* sets[2]
    cdef uint64_t head
    cdef size_t turn
    locate(table, digest, sets)
    spot.seen.head = spot.seen.tail = 0
    for turn in range(CHOICES):
        spot.keys = sets[turn & 1]
        spot.way = turn >> 1
        head = load_relaxed(&spot.keys.entries[spot.way].head)
        if head == 0:
            break
        if is_tagged(head, digest):
            spot.seen = load_pair(&spot.keys.entries[spot.way])
            if is_tagged(spot.seen.head, digest) and span_of(spot.seen.head):
                return True
    return False


cdef inline bint write_entry(
    Table* table, uint64_t digest, Spot* spot, Pair entry, uint64_t now
) noexcept nogil:
    """Store an entry. False if another worker has changed it. `spot` is NULL for a new key."""
    keep_file(table.memory, entry.tail)
    if spot == NULL:
        return insert(table, digest, entry, now)
    return swap_pair(&spot.keys.entries[spot.way], spot.seen, entry.head, entry.tail)


cdef bint insert(Table* table, uint64_t digest, Pair entry, uint64_t now) noexcept nogil
cdef void note_refusal(Spot* spot, uint64_t digest, uint64_t now) noexcept nogil
cdef uint64_t count_entries(Table* table, uint64_t now) noexcept nogil
cdef void copy_entries(Table* table, Table* old, uint64_t now) noexcept nogil
