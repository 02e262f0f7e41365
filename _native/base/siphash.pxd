"""SipHash-1-3. It is keyed, so clients cannot choose keys that collide or fill one set."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy


cdef struct Secret:
    uint64_t k0, k1


cdef inline Secret secret_from(bytes data) except *:
    return Secret(int.from_bytes(data[:8], "little"), int.from_bytes(data[8:16], "little"))


cdef inline uint64_t _rotate(uint64_t word, int bits) noexcept nogil:
    return (word << bits) | (word >> (64 - bits))


cdef inline void _round(uint64_t* v) noexcept nogil:
    v[0] += v[1]
    v[2] += v[3]
    v[1] = _rotate(v[1], 13) ^ v[0]
    v[3] = _rotate(v[3], 16) ^ v[2]
    v[0] = _rotate(v[0], 32) + v[3]
    v[2] += v[1]
    v[1] = _rotate(v[1], 17) ^ v[2]
    v[3] = _rotate(v[3], 21) ^ v[0]
    v[2] = _rotate(v[2], 32)


cdef inline void _absorb(uint64_t* v, uint64_t word) noexcept nogil:
    v[3] ^= word
    _round(v)
    v[0] ^= word


cdef inline uint64_t siphash(
    uint64_t k0, uint64_t k1, const void* data, size_t size
) noexcept nogil:
    cdef const unsigned char* at = <const unsigned char*>data
    cdef uint64_t[4] v
    cdef uint64_t word = 0
    cdef size_t i
    v[0] = k0 ^ 0x736F6D6570736575ULL
    v[1] = k1 ^ 0x646F72616E646F6DULL
    v[2] = k0 ^ 0x6C7967656E657261ULL
    v[3] = k1 ^ 0x7465646279746573ULL
    for _ in range(size >> 3):
        memcpy(&word, at, 8)
        _absorb(v, word)
        at += 8
    word = 0
    if size < 8:
        for i in range(size):
            word |= <uint64_t>at[i] << (8 * i)
    elif size & 7:  # one load of the last eight bytes, less those that are absorbed already
        memcpy(&word, at + (size & 7) - 8, 8)
        word >>= 64 - 8 * (size & 7)
    _absorb(v, word | <uint64_t>size << 56)
    v[2] ^= 0xFF
    _round(v)
    _round(v)
    _round(v)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


cdef inline uint64_t rehash(uint64_t digest, uint64_t salt) noexcept nogil:
    """Derive a hash from a secret hash and a salt, such as the period of a rate."""
    digest = (digest ^ salt) * 0x9E3779B97F4A7C15ULL
    return digest ^ (digest >> 32)
