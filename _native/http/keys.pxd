cimport cython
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


cdef int hash_key(
    Secret* secret, tuple parts, Request request, Match match, KeyHashes* key
) except -1
