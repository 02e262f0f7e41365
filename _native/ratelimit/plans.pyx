"""Caches the results of a rule's `rate` callable on the host, to fall back on when it fails.

A *plan* is the rates of one result. Host memory has the last plan of each recent key, and each
rule's lowest, as  tag:32 digest:32.  It has each plan's rates under that digest. Writes take no
lock: one that is torn or overwritten does not match its hash, and counts as unknown.
"""

cimport cython
from libc.string cimport memcmp, memcpy

from ..base.atomics cimport load, store, swap
from ..base.siphash cimport rehash, siphash
from ..shm.layout cimport PLAN_SETS, PLAN_WAYS, PLANS, RECORDS, Extension
from ..shm.records cimport host_digest, index_of
from .charges cimport UNKNOWN_PLAN_SALT
from .rate cimport Rate


cdef enum:
    SIZE = PLAN_WORDS * 8

cdef uint64_t DIGEST_MASK = 0xFFFFFFFFULL


cdef inline uint64_t _digest(const uint64_t* words) noexcept:
    return siphash(0, 0, words, SIZE) & DIGEST_MASK


cdef inline uint64_t* _way(Extension* extension, uint64_t digest, size_t way) noexcept:
    return extension.plans[(digest + way) % PLANS]


cdef bint _is_lowest(Extension* extension, const uint64_t* words) noexcept:
    cdef uint64_t digest = _digest(words)
    cdef size_t i
    for i in range(RECORDS):
        if extension.lowest_plans[i] & DIGEST_MASK == digest:
            return True
    return False


cdef void _save(Extension* extension, Plan plan) noexcept:
    """Store a plan's rates in a free way, or else over a plan that is no rule's lowest."""
    cdef size_t way, free = PLAN_WAYS
    for way in range(PLAN_WAYS):
        if memcmp(_way(extension, plan.digest, way), plan.words, SIZE) == 0:
            return
        if _way(extension, plan.digest, way)[1] == 0:
            free = way
    if free == PLAN_WAYS:
        for way in range(PLAN_WAYS):
            free = ((plan.digest >> 30) + way) % PLAN_WAYS
            if not _is_lowest(extension, _way(extension, plan.digest, free)):
                break
    memcpy(_way(extension, plan.digest, free), plan.words, SIZE)


cdef bint _fetch(Extension* extension, uint64_t digest, uint64_t* words) noexcept:
    cdef size_t way
    for way in range(PLAN_WAYS):
        memcpy(words, _way(extension, digest, way), SIZE)
        if _digest(words) == digest:
            return True
    return False


cdef double _sustained_rate(const uint64_t* words) noexcept:
    """Tokens a nanosecond, in the long run. 0 if it is unlimited, or admits nothing."""
    cdef double least = 0, rate
    cdef size_t i
    for i in range(PLAN_WORDS // 2):
        if words[2 * i + 1]:
            rate = <double>words[2 * i] / words[2 * i + 1]
            least = min(least, rate) if i else rate
    return least


cdef uint64_t* _cell_of(Extension* extension, uint64_t key) noexcept:
    """The cell with the key's last plan, or else the cell to overwrite with it."""
    cdef uint64_t* cells = extension.last_plans[key % PLAN_SETS]
    cdef size_t way
    for way in range(PLAN_WAYS):
        if cells[way] == 0 or (cells[way] ^ key) >> 32 == 0:
            return &cells[way]
    return &cells[(key >> 30) % PLAN_WAYS]


@cython.final
cdef class Plan:
    """The rates that a `rate` callable returned. No rates means unlimited."""

    def __init__(self, rates):
        cdef size_t i
        self.rates = tuple([<Rate?>rate for rate in rates[:PLAN_WORDS // 2]])
        for i in range(len(self.rates)):
            self.words[2 * i] = (<Rate>self.rates[i]).count
            self.words[2 * i + 1] = (<Rate>self.rates[i]).shape.period
        self.digest = _digest(self.words)
        self.compared = ~0ULL


cdef Plan UNLIMITED = Plan(())


@cython.final
cdef class Plans:
    """The plans of one rule. Neither of its callables raises.

    ``find(request)`` gives a `Plan`, or None if the user's callable has failed. ``build(pairs)``
    gives the rates with these counts and periods, or None if they do not suit the rule.
    """

    def __init__(self, Record record not None, find, build):
        self.record = record
        self.find = find
        self.build = build

    cdef tuple rates_for(self, Plan plan, uint64_t* key):
        """The rates to charge, given `find`'s result. May change `key` to separate buckets."""
        cdef Extension* extension = self.record.host.extension
        cdef uint64_t digest = rehash(host_digest(self.record, key[0]), 0), word
        if plan is not None:
            self.note(plan, digest)
            return plan.rates
        word = load(_cell_of(extension, digest))
        rates = self.recall(word) if (word ^ digest) >> 32 == 0 else None
        if rates is not None:
            return rates
        # Use separate buckets: the key's real plan may be larger, and must not inherit this debt.
        key[0] = rehash(key[0], UNKNOWN_PLAN_SALT)
        word = load(&extension.lowest_plans[index_of(self.record)])
        return (self.recall(word) if (word ^ self.record.digest) >> 32 == 0 else None) or ()

    cdef void note(self, Plan plan, uint64_t key) noexcept:
        cdef Extension* extension = self.record.host.extension
        cdef uint64_t* cell = _cell_of(extension, key)
        cdef uint64_t[PLAN_WORDS] words
        cdef uint64_t seen, tag = self.record.digest & ~DIGEST_MASK
        if load(cell) == key & ~DIGEST_MASK | plan.digest:
            return
        if plan.rates:
            _save(extension, plan)
        store(cell, key & ~DIGEST_MASK | plan.digest)
        cell = &extension.lowest_plans[index_of(self.record)]
        seen = load(cell)
        while seen != plan.compared and _sustained_rate(plan.words):
            if (seen & ~DIGEST_MASK == tag and _fetch(extension, seen & DIGEST_MASK, words)
                    and _sustained_rate(words) <= _sustained_rate(plan.words)):
                plan.compared = seen
            elif swap(cell, seen, tag | plan.digest):
                return
            seen = load(cell)

    cdef tuple recall(self, uint64_t word):
        cdef uint64_t[PLAN_WORDS] words
        cdef size_t i
        if word & DIGEST_MASK == UNLIMITED.digest:
            return ()
        if not _fetch(self.record.host.extension, word & DIGEST_MASK, words):
            return None
        return self.build(tuple(
            [(words[2 * i], words[2 * i + 1]) for i in range(PLAN_WORDS // 2) if words[2 * i + 1]]))
