from libc.stdint cimport uint64_t

from .request cimport Request


cdef uint64_t asked_timeout(Request request) except? 0
