"""Reads the lists of keys that top_keys.pxd keeps."""

from ..base.atomics cimport load, load_pair
from ..base.clock cimport read_clock
from .host cimport Attachment
from .layout cimport RECORDS, TOP_KEYS, TOP_TEXT
from .records cimport name_at

from collections import namedtuple

# `text` is empty for a hidden key. `digest` is the hash that names the key's buckets on this host.
TopKey = namedtuple("TopKey", "requests digest fingerprint text is_address is_cut")


cdef object _row(KeyLabel* label, uint64_t count):
    text = label.text[:min(label.size, <size_t>TOP_TEXT)].decode("utf-8", "replace")
    return TopKey(count, label.digest, label.fingerprint, text, bool(label.is_address),
                  label.size > TOP_TEXT)


def read_top_keys(Attachment attachment not None, size_t most):
    """Return the heaviest and the most refused keys, by the name of the rule, or None for shedding.
    """
    cdef Extension* shared = attachment.host.extension
    cdef uint64_t latest = period_at(read_clock(attachment.clock)), period, owner
    cdef TopKeys* top
    cdef KeyLabel label
    cdef Pair entry
    cdef size_t place, number
    cdef dict counts = {}, labels = {}, lists = {}, found = {}
    cdef list periods = [period for period in (latest - 1, latest)
                         if period and load(&shared.top_keys[period & 1].period) == period]
    for period in periods:
        top = &shared.top_keys[period & 1]
        for place in range(TOP_KEYS):
            entry = load_pair(&top.entries[place])
            number = entry.head & LIST_MASK
            if entry.tail == 0 or number >> 1 > RECORDS:
                continue
            counts[entry.head] = counts.get(entry.head, 0) + <uint32_t>entry.tail
            label = top.labels[place]
            owner = attachment.host.memory.names[number >> 1] if number >> 1 < RECORDS else 0
            if label.checksum == checksum_of(&label, entry.head, owner):
                labels[entry.head] = (<char*>&label)[:sizeof(KeyLabel)]
    for head in labels:
        lists.setdefault(head & LIST_MASK, []).append(head)
    for number, heads in lists.items():
        name = name_at(attachment.host, number >> 1, "rule") if number >> 1 < RECORDS else None
        if name is None and number >> 1 < RECORDS:
            continue
        total = sum([shared.top_keys[period & 1].totals[number] for period in periods])
        heads.sort(key=counts.get, reverse=True)
        found.setdefault(name, ([], []))[number & 1].extend([
            _row(<KeyLabel*><char*><bytes>labels[head], counts[head]) for head in heads[:most]
            if counts[head] >= LISTED_COUNT or counts[head] * LISTED_SHARE >= total
        ])
    return found
