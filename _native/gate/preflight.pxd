from libc.stdint cimport uint64_t

from .permit cimport Permit
from .rule cimport CompiledRule


cdef int charge_preflight(
    Permit permit, CompiledRule rule, tuple rates, uint64_t key, double cost
) except -1
cdef int keep_on_host(Permit permit) except -1
cpdef settle_preflight(Permit permit, int status, headers)
