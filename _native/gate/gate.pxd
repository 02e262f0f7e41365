cimport cython

from ..http.address cimport Networks
from .blocks cimport Blocklist
from ..http.headers cimport Style
from ..shm.host cimport Attachment
from ..ratelimit.store cimport Store
from ..http.paths cimport Match, Paths
from .permit cimport Permit
from ..http.request cimport Proxies, Request
from .rule cimport CompiledRule
from ..overload.shedding cimport InFlight, Shedder


@cython.final
cdef class RuleSet:
    cdef tuple rules
    cdef list everywhere  # a Match for each rule that has no path
    cdef Paths paths
    cdef dict by_path  # each path that a rule spells out: its matches, or None until it is seen
    cdef bint has_max_wait, has_priority, has_deadline, has_socket_rules
    cdef readonly bint has_conditions  # some rule has `methods` or `when`

    cdef list on_path(self, str path)
    cdef list matches(self, Request request)


@cython.final
@cython.freelist(8)
cdef class RequestContext:
    cdef readonly object adapter
    cdef readonly Gate gate
    cdef readonly Request request
    cdef public object user, native  # the framework's user and request, which the adapter sets
    cdef list applied_limits
    cdef InFlight in_flight


@cython.final
cdef class Gate:
    cdef readonly Attachment attachment
    cdef Store store
    cdef readonly Proxies proxies
    cdef Style style
    cdef RuleSet rules
    cdef readonly Shedder shedder
    cdef Paths exempt_paths
    cdef Networks exempt_networks
    cdef tuple exempt_tests
    cdef readonly Blocklist blocklist

    cdef bint is_in_time(self, RuleSet rules, list matches, Permit permit) except -1
    cdef Permit refuse_early(self, RuleSet rules, list matches, Permit permit, object refusal)
    cdef bint exempts(self, Request request) except -1
    cpdef bint blocks(self, Request request) except -1
    cdef bint sheds(self, RuleSet rules, list matches, Permit permit) except -1
    cpdef Permit receive(self, Request request, object adapter, bint is_exempt)
    cdef Permit enter_view(self, Request request, RuleSet rules)
    cdef Permit count_exempt(self, Permit permit)
    cdef Permit new_permit(self, Request request)
    cdef Permit decide(self, RuleSet rules, Permit permit)
