cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ..base.atomics cimport Wide


cdef struct Address:
    # IPv4 is held in its IPv6-mapped form, so that addresses compare by value.
    uint64_t high
    uint64_t low

cdef struct Span:
    Wide first, last


cdef inline Wide as_number(Address address) noexcept nogil:
    return <Wide>address.high << 64 | address.low


cdef inline bint is_ipv4(Address address) noexcept nogil:
    return address.high == 0 and address.low >> 32 == 0xFFFF


cdef inline Address prefix_mask(int bits) noexcept nogil:
    cdef Address mask
    mask.high = 0 if bits == 0 else ~0ULL << (64 - min(bits, 64))
    mask.low = 0 if bits <= 64 else ~0ULL << (128 - bits)
    return mask


@cython.final
cdef class Networks:
    cdef Span* spans
    cdef Py_ssize_t size
    # The addresses from `lowest` to `highest` are cut into at most `size` slices of 2**shift.
    cdef Wide lowest, highest
    cdef int shift
    cdef uint32_t* starts  # for each slice, the last span that starts before it, or 0

    cdef void add(self, Wide first, Wide last) noexcept
    cdef void index(self) noexcept
    cdef bint contains(self, Address address) noexcept


cdef bint parse_address(str text, Address* address) noexcept
cdef str format_address(Address address)
