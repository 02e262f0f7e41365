cimport cython

from .address cimport Networks
from .headers cimport Style
from .host cimport Attachment
from .ledger cimport Ledger
from .paths cimport Match, Paths
from .permit cimport Permit
from .request cimport Proxies, Request
from .rule cimport CompiledRule


@cython.final
cdef class RuleSet:
    cdef tuple rules
    cdef list everywhere
    cdef Paths paths

    cdef list matches(self, Request request)


@cython.final
cdef class Gate:
    cdef readonly Attachment attachment
    cdef Ledger ledger
    cdef readonly Proxies proxies
    cdef Style style
    cdef RuleSet rules
    cdef Paths exempt_paths
    cdef Networks exempt_networks
    cdef tuple exempt_tests

    cdef bint exempts(self, Request request) except -1
    cdef int apply(self, CompiledRule rule, Match match, Permit permit, bint preflight) except -1
    cpdef Permit enter(self, Request request)
