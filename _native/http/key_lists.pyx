"""Counts a request's key in the lists of top keys, and labels it for the operator."""

cimport cython
from libc.string cimport memcpy, memset

from ..base.atomics cimport add, load_relaxed
from ..base.clock cimport read_coarse_clock
from ..base.siphash cimport rehash, secret_from
from ..shm.layout cimport RECORDS, TOP_TEXT, TopKeys
from ..shm.records cimport index_of
from ..shm.top_keys cimport (
    LIST_MASK, MOST_REFUSED, checksum_of, count_key, current_generation, is_due_a_label,
)
from .keys cimport KeyHashes, KeyPart, hash_key, key_values, network_of, request_key
from .paths cimport Match

import shlex

cdef tuple BY_ADDRESS = (KeyPart("ip", "", None),)


cdef str _as_text(object value):
    if isinstance(value, bytes):
        return (<bytes>value)[:TOP_TEXT + 1].decode("utf-8", "backslashreplace")
    return (<str>value)[:TOP_TEXT + 1]


@cython.final
cdef class KeyLists:
    """The two lists of one rule, or of shedding. With no `parts`, it lists refused addresses.

    With a `fleet_secret`, fingerprints are hashed with it, so that hosts agree on them. Without
    one, a fingerprint is the key's own hash.
    """

    def __init__(self, Attachment attachment not None, Record record, parts, bint shows_keys,
                 bytes fleet_secret):
        self.attachment = attachment
        self.record = record
        self.parts = tuple(parts) or BY_ADDRESS
        self.is_keyed = self.parts is not BY_ADDRESS
        self.shows_keys = shows_keys
        self.has_fleet_secret = fleet_secret is not None
        if self.has_fleet_secret:
            self.fleet_secret = secret_from(fleet_secret)

    cdef int note(self, KeyList which, Request request, RequestKey key) except -1:
        cdef TopKeys* top = current_generation(
            self.attachment.host.extension, read_coarse_clock(self.attachment.clock))
        cdef uint64_t owner = 0 if self.record is None else self.record.digest
        cdef size_t number = 2 * (RECORDS if self.record is None else index_of(self.record)) + which
        cdef uint64_t head = rehash(key.digest, owner + which) & ~<uint64_t>LIST_MASK | number
        cdef uint64_t total = load_relaxed(&top.totals[number])
        cdef size_t place = 0
        cdef uint32_t count
        cdef KeyLabel label
        self.unsent[<int>which] += 1
        if self.unsent[<int>which] > min(total >> 8, 63):  # in batches: all workers write this word
            add(&top.totals[number], self.unsent[<int>which])
            self.unsent[<int>which] = 0
        self.draws += 1
        count = count_key(top, head, rehash(rehash(self.draws, head), 0) >> 32, &place)
        if is_due_a_label(count, total, self.shows_keys and top.labels[place].size == 0):
            self.describe(&label, request, key)
            label.checksum = checksum_of(&label, head, owner)
            top.labels[place] = label
        return 0

    cdef int note_refused(self, Request request, RequestKey key, object refusal) except -1:
        """Count a refusal, and give it its `key`. `refusal` is None under a shadow rule."""
        cdef KeyHashes address = KeyHashes(0, 0)
        if not self.is_keyed:
            hash_key(&self.attachment.host.secret, self.parts, request, None, None, &address)
            key = request_key(address.first, None, None)
        elif refusal is not None:
            values = [request.client if each is None else each
                      for each in key_values(self.parts, request, key)]
            refusal.key = values[0] if len(values) == 1 else tuple(values)
        return self.note(MOST_REFUSED, request, key)

    cdef int describe(self, KeyLabel* label, Request request, RequestKey key) except -1:
        cdef list values = key_values(self.parts, request, key)
        cdef KeyHashes shared = KeyHashes(0, 0)
        cdef bytes text
        memset(label, 0, sizeof(KeyLabel))
        label.digest = label.fingerprint = key.digest
        label.is_address = values.count(None) == len(values)
        if self.has_fleet_secret and not label.is_address:
            hash_key(&self.fleet_secret, self.parts, request, <Match>key.match, <list>key.results,
                     &shared)
            label.fingerprint = shared.last if key.is_last else shared.first
        if label.is_address or self.shows_keys:
            words = [network_of(request) if each is None else _as_text(each) for each in values]
            joined = words[0] if label.is_address or len(words) == 1 else shlex.join(words)
            text = joined.encode("utf-8", "backslashreplace")
            label.size = min(len(text), TOP_TEXT + 1)
            memcpy(label.text, <const char*>text, min(label.size, <size_t>TOP_TEXT))
        return 0
