from ..http.request cimport Request
from ..overload.demand cimport UNSET, Priority
from .rule cimport CompiledRule


cdef frozenset USUAL_METHODS

cdef bint has_method(CompiledRule rule, Request request, bint is_socket) except -1
cdef bint applies(CompiledRule rule, Request request, bint is_socket) except -1
cdef bint is_true_for_every_method(object test, Request request) except -1
cdef Priority priority_under(CompiledRule rule, Request request) except? UNSET
