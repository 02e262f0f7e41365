"""Runs a rule's conditions on a request, under its own method and under each override method."""

from ..http.methods import WEBSOCKET as _WEBSOCKET

cdef str WEBSOCKET = _WEBSOCKET
# A client can name any number of override methods, so callables are run for these only.
USUAL_METHODS = frozenset(
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY"])


cdef object _call_as(object function, Request request, str method):
    """Call `function` as if a method-override layer had changed the method to `method`."""
    request.shown_method = method
    try:
        return function(request)
    finally:
        request.shown_method = None


cdef bint has_method(CompiledRule rule, Request request, bint is_socket) except -1:
    """Whether `methods` accept the method of the request itself, or its being a handshake."""
    if rule.methods is None or is_socket and WEBSOCKET in rule.methods:
        return True
    method = request.method_name()
    return method in rule.methods and method != WEBSOCKET


cdef bint applies(CompiledRule rule, Request request, bint is_socket) except -1:
    """Whether `methods` and `when` accept the request's own method, or an override method."""
    if has_method(rule, request, is_socket) and (rule.when is None or rule.when(request)):
        return True
    if not request.other_methods():
        return False
    for method in request.other_methods() & (rule.methods or USUAL_METHODS):
        if method != WEBSOCKET and (rule.when is None or _call_as(rule.when, request, method)):
            return True
    return False


cdef bint is_true_for_every_method(object test, Request request) except -1:
    if not test(request):
        return False
    for method in request.other_methods():
        if method not in USUAL_METHODS or not _call_as(test, request, method):
            return False
    return True


cdef Priority priority_under(CompiledRule rule, Request request) except? UNSET:
    """The lowest that the rule gives, under the request's own method and its override methods."""
    cdef int priority
    if rule.find_priority is None:
        return rule.priority
    priority = rule.find_priority(request)
    for method in request.other_methods() & USUAL_METHODS:
        priority = min(priority, <int>_call_as(rule.find_priority, request, method))
    return <Priority>priority
