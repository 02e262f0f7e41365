from ..breaker.outcomes cimport CallEvent
from ..ratelimit.charges cimport Charge
from ..ratelimit.store cimport Store
from .applied cimport AppliedRule


cdef int tell_all(AppliedRule applied, CallEvent event) except -1
cdef int finish_all(
    AppliedRule first, Store store, Charge** charges, raw, int status, error, bint complete,
    bint is_late
) except -1
