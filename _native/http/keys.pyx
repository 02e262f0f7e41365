"""Extracts a rule's key from a request, and hashes it."""

cimport cython

from .address cimport Address, format_address, is_ipv4, parse_address
from ..base.keyhash cimport ADDRESS_PART, MISSING_PART, hash_normalized, hash_part, normalize_key
from ..shm.records cimport Record
from .request cimport Proxies, from_wsgi


cdef enum:
    IP
    HEADER
    QUERY
    COOKIE
    PARAM
    CALLABLE

cdef dict SOURCES = {
    "ip": IP, "header": HEADER, "query": QUERY, "cookie": COOKIE, "param": PARAM,
    "callable": CALLABLE,
}
cdef HeaderName COOKIES = HeaderName("Cookie")


@cython.final
cdef class KeyPart:
    """One part of a key. `function` is the user's callable, or a normalizer from key_forms.py."""

    def __init__(self, str source not None, str name not None, function):
        self.source = SOURCES[source]
        self.name = name
        self.header = HeaderName(name)
        self.function = function


cdef inline uint64_t _hash_client(
    Secret* secret, uint64_t before, int kind, Proxies proxies, Address address, bint has_address
) noexcept:
    if not has_address:
        return hash_part(secret, before, kind, NULL, 0)
    if not is_ipv4(address):
        address.high &= proxies.ipv6_mask.high
        address.low &= proxies.ipv6_mask.low
    return hash_part(secret, before, kind, &address, sizeof(Address))


cdef uint64_t _hash_address(Secret* secret, uint64_t before, int kind, Request request) except? 0:
    request.locate()
    return _hash_client(secret, before, kind, request.proxies, request.address, request.has_address)


cdef uint64_t _hash_found(Secret* secret, uint64_t before, object value, Request request) except? 0:
    if not value:
        return _hash_address(secret, before, MISSING_PART, request)
    if type(value) is not tuple:
        return hash_normalized(secret, before, value)
    for part in <tuple>value:
        before = _hash_found(secret, before, part, request)
    return before


cdef str _unescaped(KeyPart part, str text):
    text = part.function(text) if "%" in text or "+" in text else text
    return from_wsgi(text)


cdef list _query_values(KeyPart part, Request request):
    cdef list values = []
    cdef str field
    for field in request.query().split("&"):
        name, _, value = field.partition("=")
        if _unescaped(part, name) == part.name:
            values.append(_unescaped(part, value))
    return values


cdef list _cookie_values(KeyPart part, Request request):
    cdef str header = request.header(COOKIES, "; ") or "", field
    cdef list values = []
    if not request.asgi:
        header = from_wsgi(header)
    for field in header.split(";"):
        name, equals, value = field.partition("=")
        if equals and name.strip() == part.name:
            values.append(value.strip())
    if len(values) > 1 or '"' in header:  # Flask skips some that others read
        return part.function(header, part.name, values)
    return values


cdef object _param_value(KeyPart part, Match match):
    cdef str value = match.param(part.name)
    if match.is_rest(part.name):
        return value
    if "." in value or value[len(value) - 1] == "\n":
        return part.function(value, match.is_last(part.name))
    # Routers read 7, 007 and +7 as one number, and a UUID in either case.
    if value.isascii() and (
            value[0] != "0" and value.isdigit() or value[0].isalpha() and len(value) < 32):
        return value
    return part.function(value)


cdef inline object _header_value(KeyPart part, Request request):
    cdef str value = request.header(part.header, None)
    return None if value is None else value.strip()


cdef inline list _listed_values(KeyPart part, Request request):
    return (_query_values if part.source == QUERY else _cookie_values)(part, request) or [None]


cdef list hash_key(
    Secret* secret, tuple parts, Request request, Match match, list results, KeyHashes* key
):
    """Mix each part's value into both hashes in `key`. Return its callables' results, or None.

    To hash the key again, pass those as `results`.
    """
    cdef KeyPart part
    cdef list values
    cdef bint same
    cdef Py_ssize_t called = 0
    for part in parts:
        same = key.first == key.last
        if part.source == IP:
            key.first = _hash_address(secret, key.first, ADDRESS_PART, request)
            key.last = key.first if same else _hash_address(secret, key.last, ADDRESS_PART, request)
            continue
        if part.source == HEADER:
            first = last = _header_value(part, request)
        elif part.source == PARAM:
            first = last = _param_value(part, match)
        elif part.source == CALLABLE:
            if results is None:
                results = [part.function(request)]
            elif called == len(results):
                results.append(part.function(request))
            first = last = results[called]
            called += 1
        else:
            values = _listed_values(part, request)
            first, last = values[0], values[len(values) - 1]
        key.first = _hash_found(secret, key.first, first, request)
        key.last = key.first if same and first is last else _hash_found(
            secret, key.last, last, request)
    return results


cdef list key_values(tuple parts, Request request, RequestKey key):
    """The values that `hash_key` hashed, as the app reads them. None is the client's address."""
    cdef KeyPart part
    cdef list values = []
    cdef Py_ssize_t called = 0
    for part in parts:
        if part.source == IP:
            value = None
        elif part.source == HEADER:
            value = from_wsgi(_header_value(part, request) or "")
        elif part.source == PARAM:
            value = _param_value(part, <Match>key.match)
        elif part.source == CALLABLE:
            # A rule that counts nothing by its key has not called it.
            value = None if <object>key.results is None else (<list>key.results)[called]
            called += 1
        else:
            value = _listed_values(part, request)[-1 if key.is_last else 0]
        if value and type(value) is tuple:
            values += [each or None for each in value]
        else:
            values.append(value or None)
    return values


cdef str network_of(Request request):
    """The client's address, or for IPv6 the network that counts as one client."""
    cdef Address address = request.address, mask = request.proxies.ipv6_mask
    if not request.has_address:
        return "(no address)"
    if is_ipv4(address) or mask.low == ~0ULL:
        return format_address(address)
    bits = (<object>mask.high).bit_count() + (<object>mask.low).bit_count()
    return f"{format_address(Address(address.high & mask.high, address.low & mask.low))}/{bits}"


def hash_given(Record record not None, Proxies proxies not None, parts):
    """Hash a key that a person gives, as `hash_key` would for a request that has it.

    Each part is a kind and a value: "value" and what a request would give; "ip" and an address; or
    "missing" and the address of a request that lacks the value.
    """
    cdef Secret* secret = &record.attachment.secret
    cdef uint64_t digest = record.seed
    cdef Address address = Address(0, 0)
    cdef bint has_address
    for kind, value in parts:
        if kind == "value":
            digest = hash_normalized(secret, digest, normalize_key(value))
        else:
            has_address = parse_address(<str?>value, &address)
            digest = _hash_client(secret, digest, ADDRESS_PART if kind == "ip" else MISSING_PART,
                                  proxies, address, has_address)
    return digest
