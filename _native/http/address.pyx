"""Parses and formats IP addresses, and matches them against ranges."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND
from libc.string cimport memchr, memcpy


cdef extern from "<arpa/inet.h>" nogil:
    enum:
        AF_INET6
        INET6_ADDRSTRLEN
    int inet_pton(int family, const char* text, void* packed)
    const char* inet_ntop(int family, const void* packed, char* text, unsigned size)


cdef bint _is_port(const char* at, const char* end) noexcept:
    """Whether what follows an address is nothing, or a port."""
    if at == end:
        return True
    if at[0] != b":" or not 2 <= end - at <= 6:
        return False
    at += 1
    while at < end and b"0" <= at[0] <= b"9":
        at += 1
    return at == end


cdef inline bint _is_digit(const char* at) noexcept:
    return <unsigned char>(at[0] - 48) <= 9


cdef bint _parse_ipv4(const char* at, const char* end, Address* address) noexcept:
    """CPython puts a NUL at `end`, so no step needs to look for that."""
    cdef uint64_t value = 0, part
    cdef int i
    for i in range(4):
        if not _is_digit(at):
            return False
        part = at[0] - 48
        at += 1
        if part and _is_digit(at):  # a digit after a leading zero is left, and fails below
            part = part * 10 + (at[0] - 48)
            at += 1
            if _is_digit(at):
                part = part * 10 + (at[0] - 48)
                at += 1
        if part > 255 or i < 3 and at[0] != b".":
            return False
        value = value << 8 | part
        at += i < 3
    address.high = 0
    address.low = 0xFFFF00000000ULL | value
    return _is_port(at, end)


cdef bint _parse_ipv6(const char* at, const char* end, Address* address) noexcept:
    cdef char[INET6_ADDRSTRLEN] text
    cdef unsigned char[16] packed
    cdef const char* stop
    cdef int i
    if at[0] == b"[":
        stop = <const char*>memchr(at, b"]", end - at)
        if stop == NULL or not _is_port(stop + 1, end):
            return False
        at += 1
        end = stop
    stop = <const char*>memchr(at, b"%", end - at)  # a zone
    if stop != NULL:
        end = stop
    if end - at >= INET6_ADDRSTRLEN or memchr(at, 0, end - at) != NULL:
        return False
    memcpy(text, at, end - at)
    text[end - at] = 0
    if inet_pton(AF_INET6, text, packed) != 1:
        return False
    for i in range(8):
        address.high = address.high << 8 | packed[i]
        address.low = address.low << 8 | packed[8 + i]
    return True


cdef bint parse_address(str text, Address* address) noexcept:
    """Read an address, with or without a port, brackets or a zone."""
    cdef const char* start = <const char*>PyUnicode_DATA(text)
    cdef Py_ssize_t size = len(text)
    if size == 0 or PyUnicode_KIND(text) != 1:
        return False
    return _parse_ipv4(start, start + size, address) or _parse_ipv6(start, start + size, address)


cdef str _format_ipv4(uint32_t value):
    """Every refusal names its client, and `inet_ntop` is slow: it calls `sprintf`."""
    cdef char[16] text
    cdef size_t size = 0, part
    cdef int shift
    for shift in range(24, -8, -8):
        part = value >> shift & 0xFF
        text[size] = 48 + part // 100
        size += part >= 100
        text[size] = 48 + part // 10 % 10
        size += part >= 10
        text[size], text[size + 1] = 48 + part % 10, b"."
        size += 2
    return text[:size - 1].decode("ascii")


cdef str format_address(Address address):
    cdef char[INET6_ADDRSTRLEN] text
    cdef unsigned char[16] packed
    cdef int i
    if is_ipv4(address):
        return _format_ipv4(<uint32_t>address.low)
    for i in range(8):
        packed[i] = address.high >> (56 - 8 * i) & 0xFF
        packed[8 + i] = address.low >> (56 - 8 * i) & 0xFF
    inet_ntop(AF_INET6, packed, text, INET6_ADDRSTRLEN)
    return text.decode("ascii")


cdef Wide _wide(number) except? 0:
    cdef Address address
    address.high, address.low = divmod(number, 1 << 64)
    return as_number(address)


cdef list _spans(ranges):
    """Return the first and the last address of each range, as integers."""
    cdef Address address
    cdef list spans = []
    cdef object ipv4_start = 0xFFFF00000000, ipv4_end = 0x1000000000000
    for text, bits in ranges:
        if not parse_address(<str?>text, &address):
            raise ValueError(f"{text!r} is not an address")
        start = <object>address.high << 64 | <object>address.low
        end = start + (<object>1 << ((128 if ":" in text else 32) - bits))
        if start < ipv4_start < end:  # "::/0" does not mean the IPv4 addresses that it surrounds
            spans.append((start, ipv4_start - 1))
            start = ipv4_end
        if start < end:
            spans.append((start, end - 1))
    return spans


cdef inline size_t _slice_of(Networks networks, Wide number) noexcept:
    return min(<size_t>((number - networks.lowest) >> networks.shift), <size_t>networks.size - 1)


@cython.final
cdef class Networks:
    """A set of address ranges, each given as its first address and its prefix length.

    They are sorted, merged and indexed, so even thousands cost a request little.
    """

    def __cinit__(self, ranges, size_t spare=0):
        """`spare` is the room for calls of `add`."""
        spans = _spans(ranges)
        cdef size_t room = len(spans) + spare
        self.spans = <Span*>PyMem_Malloc(room * sizeof(Span) + (room + 1) * sizeof(uint32_t))
        if self.spans == NULL:
            raise MemoryError
        self.starts = <uint32_t*>(self.spans + room)
        for first, last in sorted(spans):
            self.add(_wide(first), _wide(last))
        self.index()

    def __dealloc__(self):
        PyMem_Free(self.spans)

    cdef void add(self, Wide first, Wide last) noexcept:
        """Add a range that starts no sooner than any before it. Call `index` after the last."""
        if self.size == 0 or first > self.spans[self.size - 1].last:
            self.spans[self.size].first = first
            self.spans[self.size].last = last
            self.size += 1
        elif last > self.spans[self.size - 1].last:
            self.spans[self.size - 1].last = last

    cdef void index(self) noexcept:
        """Note where each slice starts. A search of every span would miss the cache many times."""
        cdef size_t size = self.size, at, number, done = 0
        if size == 0:
            self.lowest, self.highest = 1, 0
            return
        self.lowest, self.highest = self.spans[0].first, self.spans[size - 1].last
        self.shift = 0
        while self.shift < 127 and (self.highest - self.lowest) >> self.shift >= size:
            self.shift += 1
        for at in range(size):
            number = _slice_of(self, self.spans[at].first)
            while done <= number:
                self.starts[done] = at - 1 if at else 0
                done += 1
        while done <= size:
            self.starts[done] = size - 1
            done += 1

    cdef bint contains(self, Address address) noexcept:
        cdef Wide number = as_number(address)
        cdef size_t half, at, left
        cdef const uint32_t* start
        if number < self.lowest or number > self.highest:
            return False
        start = self.starts + _slice_of(self, number)
        at = start[0]
        left = start[1] - at + 1
        while left > 1:  # with no branch on the address, which would be mispredicted half the time
            half = left >> 1
            at += half & -<size_t>(self.spans[at + half].first <= number)
            left -= half
        return number <= self.spans[at].last
