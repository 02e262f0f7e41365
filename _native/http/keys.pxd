cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from .paths cimport Match
from .request cimport HeaderName, Request
from ..base.siphash cimport Secret


cdef struct KeyHashes:
    # Frameworks disagree on whether the first or the last of a repeated parameter or cookie
    # counts. A request that repeats one is charged under both, so it cannot evade a limit.
    uint64_t first
    uint64_t last


@cython.final
cdef class KeyPart:
    cdef int source
    cdef str name
    cdef HeaderName header
    cdef object function


cdef struct RequestKey:
    # What is needed to read a request's key again. Whoever has this keeps both objects alive.
    uint64_t digest
    PyObject* match  # a `Match`, or None
    PyObject* results  # a list of what the key's callables returned, or None: each runs only once
    bint is_last  # of a repeated parameter or cookie


cdef inline RequestKey request_key(uint64_t digest, Match match, list results) noexcept:
    return RequestKey(digest, <PyObject*>match, <PyObject*>results, False)


cdef list hash_key(
    Secret* secret, tuple parts, Request request, Match match, list results, KeyHashes* key
)
cdef list key_values(tuple parts, Request request, RequestKey key)
cdef str network_of(Request request)
