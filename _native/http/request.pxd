cimport cython
from libc.stdint cimport uint64_t

from .address cimport Address, Networks


@cython.final
cdef class HeaderName:
    cdef str wsgi
    cdef bytes asgi


cdef enum Peers:  # what the server gives as a request's peer
    UNKNOWN
    REAL_PEER  # the peer, or an address that a proxy has vouched for
    FIRST_HOP  # the first entry of X-Forwarded-For, whoever wrote it


@cython.final
cdef class Proxies:
    cdef Networks trusted
    cdef bint trusts_unix, is_set
    cdef Py_ssize_t hops
    cdef HeaderName client_header  # None for X-Forwarded-For
    cdef Address ipv6_mask
    cdef object watch
    cdef Peers peers
    cdef bint has_warned, lacked_header
    cdef uint64_t direct  # the number of requests that came through no trusted proxy


@cython.final
@cython.freelist(8)
cdef class Request:
    cdef readonly object raw
    cdef dict fields
    cdef bint asgi
    cdef Proxies proxies
    cdef dict listed  # an ASGI request's header lines by name, once a callable has listed them
    cdef str _path
    cdef str other_path  # a second path that some frameworks route on: see `route`
    cdef bint located, has_address, from_proxy, had_first_hop
    cdef bint is_named  # the address is from `client_header`
    cdef public object _receive  # the ASGI server's `receive`
    cdef int priority, standing  # its rank, which the gate sets: see demand.pxd
    cdef Address address
    cdef frozenset _other_methods
    cdef str shown_method  # the override method that `method` shows to a running callable
    # For a CORS preflight: see preflight.pyx.
    cdef readonly bint has_deposit
    cdef bint runs_view
    cdef object fleet  # the Redis store to charge if the preflight proves forged
    cdef tuple deferred  # the `AppliedRule` and the refusal that hold if the view is about to run

    cdef bint has(self, str key) except -1
    cdef int put(self, str key, object value) except -1
    cdef int drop(self, str key) except -1
    cdef str method_name(self)
    cdef frozenset other_methods(self)
    cdef str route(self)
    cdef str query(self)
    cdef str header(self, HeaderName name, str separator)
    cdef int locate(self) except -1
    cdef bint is_from_proxy(self) except -1
    cdef bint is_proxys_own(self) noexcept
    cdef bint is_peer_replaced(self) except -1
    cdef bint is_preflight(self) except -1
    cdef bint has_body(self) except -1


cdef Request new_request(object raw, bint asgi, Proxies proxies)
cdef str from_wsgi(str text)
