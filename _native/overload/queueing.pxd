from libc.stdint cimport uint64_t

from ..http.request cimport Request


cdef uint64_t socket_age(Request request) except? 0
cdef uint64_t header_age(Request request) except? 0
cdef str proxy_of(Request request)
