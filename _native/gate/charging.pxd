from ..http.paths cimport Match
from .permit cimport Permit
from .rule cimport CompiledRule


cdef int apply_rule(CompiledRule rule, Match match, Permit permit, bint preflight) except -1
cdef int add_rules(Permit permit, tuple rules, list matches) except -1
