cimport cython
from libc.stdint cimport uint64_t

from ..breaker.state_machine cimport StateMachine
from ..http.key_lists cimport KeyLists
from ..ratelimit.bans cimport Ban
from ..ratelimit.charges cimport OnOutage
from ..overload.adaptive_limit cimport AdaptiveLimit
from ..ratelimit.named cimport NamedRates
from ..ratelimit.plans cimport Plans
from ..shm.records cimport Record
from ..overload.demand cimport Priority


@cython.final
cdef class CompiledRule:
    cdef Record record
    cdef tuple patterns
    cdef frozenset methods
    cdef object when
    cdef tuple key
    cdef KeyLists lists
    cdef tuple rates
    cdef Plans plans  # replaces `rates` if `rate` is a callable
    cdef NamedRates per_key  # or None
    cdef Ban ban
    cdef bint is_listed  # in headers
    cdef double cost
    cdef object find_cost
    cdef object charge_when
    cdef uint64_t concurrency, concurrency_per_key
    cdef AdaptiveLimit adaptive_limit
    cdef uint64_t wait
    cdef long long queue
    cdef StateMachine breaker
    cdef bint holds  # whether its requests hold a slot or a breaker call while they run
    cdef bint shadow
    cdef bint adaptive, is_global
    cdef Priority priority
    cdef object find_priority  # replaces `priority` if that is a callable
    cdef uint64_t max_wait
    cdef uint64_t deadline  # NEVER for none
    cdef OnOutage on_outage
    cdef bint exact
