"""Hashes the keys that users' code supplies."""


cdef object _convert_part(object part):
    kind = type(part)
    if kind is str or kind is bytes:
        return part
    if isinstance(part, str):
        return str.__str__(part)
    if isinstance(part, (bytes, bytearray, memoryview)):
        return bytes(part)
    if kind is int and not -1e300 < part < 1e300:
        return hex(part)  # str() refuses very long numbers
    # The default str() includes the object's address, which would give each request its own
    # bucket. A set's str() has a different order in each process.
    if part is None or isinstance(part, (set, frozenset)) or (
            kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__):
        raise TypeError(f"a key must be text, bytes, a number or a tuple, not {kind.__name__}")
    return str(part)


cpdef object normalize_key(object key):
    """Convert a key to str, bytes or a tuple of those, so that hashing it runs no user code."""
    if isinstance(key, (tuple, list)):
        return tuple(["" if part is None else _convert_part(part) for part in key])
    return _convert_part(key)


cdef uint64_t hash_normalized(Secret* secret, uint64_t before, object key) noexcept:
    if isinstance(key, str):
        return hash_text(secret, before, key)
    if isinstance(key, bytes):
        return hash_part(secret, before, BYTES_PART, <const char*><bytes>key, len(<bytes>key))
    for part in <tuple>key:
        before = hash_normalized(secret, before, part)
    return before
