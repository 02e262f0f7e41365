"""Turns keys into the keyed hashes that host memory stores in their place.

Each part of a key is hashed under the hash of the parts before it and under its own kind, so
("a:b", "c") and ("a", "b:c") differ, as do an address and a header that spells one.

These hashes name buckets in Redis, which outlive a release: they must never change.
"""

from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport uint64_t

from .siphash cimport Secret, siphash


cdef enum:  # 1, 2 and 4 are text of that many bytes a character
    BYTES_PART = 1
    ADDRESS_PART = 8
    MISSING_PART = 9


cdef inline uint64_t hash_part(
    Secret* secret, uint64_t before, uint64_t kind, const void* data, size_t size
) noexcept:
    return siphash(secret.k0 ^ before, secret.k1 + kind, data, size)


cdef inline uint64_t hash_text(Secret* secret, uint64_t before, object text) noexcept:
    # Equal strings have equal bytes in CPython, so hash those: encoding them could fail.
    cdef size_t width = PyUnicode_KIND(text)
    cdef size_t size = PyUnicode_GET_LENGTH(text) * width
    return hash_part(secret, before, width, PyUnicode_DATA(text), size)


cpdef object normalize_key(object key)
cdef uint64_t hash_normalized(Secret* secret, uint64_t before, object key) noexcept
