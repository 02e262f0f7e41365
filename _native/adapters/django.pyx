"""The Django request path, for requests that are admitted.

It imports no Django: it needs only a request's ``META`` and ``path_info``, and a response.
"""

cimport cython
from cpython.object cimport PyObject

from ..base.vectorcall cimport Arguments, call_directly, call_with, is_direct_call
from ..gate.gate cimport Gate, RequestContext
from ..gate.permit cimport Permit
from ..gate.preflight cimport settle_preflight
from .refusal_log cimport RefusalLog, close_refusal_log, open_refusal_log
from ..http.headers cimport with_room
from ..http.request cimport Request, new_request

from ..gate.gate import CONTEXT_KEY as _CONTEXT_KEY
from ..gate.permit import VIEW_PERMITS

# Set in the environ or scope of a request that skipped the gate because its view may be exempt.
UNCHECKED = "pyguard.unchecked"

cdef str CONTEXT_KEY = _CONTEXT_KEY
cdef list EMPTY = []
cdef dict LOWER = {name: name.lower() for name in (
    "RateLimit", "RateLimit-Policy",
    "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset")}


cdef class DjangoFastPath:
    """The base of ``GuardMiddleware``. It serves an admitted WSGI request in compiled code."""

    cdef public object get_response
    cdef public object _fast_class  # requests of other classes take the slow path
    cdef object adapter, may_be_exempt, serve_slowly, before_view
    cdef list exemptions
    cdef Gate gate
    cdef void* direct_call

    def __init__(self, get_response, adapter, list exemptions not None, may_be_exempt,
                 serve_slowly, before_view):
        """`exemptions` is empty until some view is exempt. The callables take a request."""
        self.get_response = get_response
        self.adapter = adapter
        self.gate = <Gate?>adapter.gate
        self.exemptions = exemptions
        self.may_be_exempt = may_be_exempt
        self.serve_slowly = serve_slowly
        self.before_view = before_view
        call_directly(self, &self.direct_call, <void*>_call_fast_path)

    def __call__(self, request):
        return self.serve(request)

    def process_view(self, request, view, args, kwargs, /):
        if self.exemptions or request.method == "OPTIONS":
            return self.before_view(request, view)

    @cython.final
    cdef object serve(self, request):
        cdef Request gate_request
        cdef Permit permit
        cdef RefusalLog refusal_log
        cdef bint is_exempt
        if type(request) is not self._fast_class:
            return self.serve_slowly(request)
        gate_request = new_request(request.META, False, self.gate.proxies)
        gate_request._path = request.path_info
        is_exempt = self.exemptions and self.may_be_exempt(request)
        permit = self.gate.receive(gate_request, self.adapter, is_exempt)
        if is_exempt:
            note_unchecked(permit)
        if permit.waiting or permit.refusal is not None:
            return self.adapter.call(permit, request, self.get_response)
        refusal_log = open_refusal_log(True)
        try:
            response = self.get_response(request)
            if hides_no_refusal(response):
                return finish_response(permit, response)
            return self.adapter.review(permit, request, response, refusal_log.errors)
        except BaseException as error:
            response = self.adapter.answer_error(permit, request, error)
            if response is None:
                raise
            return response
        finally:
            close_refusal_log(refusal_log)
            gate_request.drop(CONTEXT_KEY)


cdef object _call_fast_path(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_direct_call(self, DjangoFastPath, nargsf, names, 1):
        return (<DjangoFastPath>self).serve(<object>args[0])
    return call_with(self.__call__, args, nargsf, names)


cpdef note_unchecked(Permit permit):
    """Mark a request that may be exempt as UNCHECKED, unless the gate checked it anyway."""
    if not (permit.is_for_view or permit.request.other_methods()):
        permit.request.put(UNCHECKED, True)


def admit_late(RequestContext context not None):
    """Pass an unchecked request through the gate. Its first permit absorbs the new one."""
    context.request.drop(CONTEXT_KEY)
    permit = context.gate.receive(context.request, context.adapter, False)
    context.request.raw.setdefault(VIEW_PERMITS, []).append(permit)
    return permit


cpdef bint hides_no_refusal(response) except -1:
    """Whether a response can hide no refusal: it is neither a stream nor a 500."""
    return getattr(response, "streaming", True) is False and response.status_code != 500


cpdef finish_response(Permit permit, response):
    """Add the rate-limit headers to a response, and finish the permit unless it streams."""
    cdef list headers = with_room(EMPTY)
    if permit.request.has_deposit:
        size = [] if response.streaming else [("Content-Length", str(len(response.content)))]
        settle_preflight(permit, response.status_code, [*response.items(), *size])
    permit.add_headers_to(headers, False)
    set_missing_headers(response.headers, headers)
    if (permit.needs_finish or permit.in_flight is not None
            or permit.deadline is not None) and not response.streaming:
        permit.finish(response.status_code, None, True)
    elif permit.in_flight is not None:
        permit.in_flight.answered()
    return response


cpdef int set_missing_headers(given, list headers) except -1:
    """``given.setdefault`` for headers that are known to be valid: its own check is slow."""
    cdef tuple header
    store = getattr(given, "_store", None)  # private to Django, hence the fallback
    for header in headers:
        if type(store) is dict:
            lower = LOWER.get(header[0])
            (<dict>store).setdefault(header[0].lower() if lower is None else lower, header)
        else:
            given.setdefault(*header)
    return 0
