from libc.stdint cimport uint64_t

from .applied cimport AppliedRule
from .permit cimport Permit
from .rule cimport CompiledRule


cdef AppliedRule charge_preflight(
    Permit permit, CompiledRule rule, tuple rates, uint64_t key, double cost
)
cdef int keep_on_host(Permit permit) except -1
cpdef settle_preflight(Permit permit, int status, headers)
