"""The path of a served request through middleware that maps a request to a response.

Its requests have Django's ``META`` and ``path_info``, and its responses Django's ``headers``.
"""

cimport cython
from cpython.object cimport PyObject

from ..base.vectorcall cimport Arguments, call_directly, call_with, is_plain_call
from ..gate.gate cimport Gate, RequestContext
from ..gate.permit cimport Permit
from ..gate.preflight cimport settle_preflight
from .refusal_log cimport RefusalLog, leave, open_refusal_log
from ..http.request cimport Request, new_request

from ..gate.gate import CONTEXT_KEY as _CONTEXT_KEY
from ..gate.permit import VIEW_PERMITS

# Set in the environ or scope of a request that was let past the gate before its view was known.
UNCHECKED = "pyguard.unchecked"

cdef str CONTEXT_KEY = _CONTEXT_KEY
cdef dict LOWER = {}  # the few names of our headers


cdef class Layer:
    """The compiled part of ``GuardMiddleware``, which supplies the methods for slow paths."""

    cdef public object get_response
    cdef public object _plain_kind  # the class of request that needs no more than this, or None
    cdef object adapter, may_be_exempt
    cdef list exemptions
    cdef Gate gate
    cdef void* direct_call

    def __init__(self, get_response, adapter, list exemptions not None, may_be_exempt):
        """`exemptions` is empty until some view is exempt. `may_be_exempt` tests a request."""
        self.get_response = get_response
        self.adapter = adapter
        self.gate = <Gate?>adapter.gate
        self.exemptions = exemptions
        self.may_be_exempt = may_be_exempt
        call_directly(self, &self.direct_call, <void*>_call_layer)

    def __call__(self, request):
        return self.serve(request)

    def process_view(self, request, view, args, kwargs, /):
        if self.exemptions or request.method == "OPTIONS":
            return self._process_view(request, view)

    @cython.final
    cdef object serve(self, request):
        cdef Request ours
        cdef Permit permit
        cdef RefusalLog refusal_log
        cdef bint is_exempt
        if type(request) is not self._plain_kind:
            return self._call(request)
        ours = new_request(request.META, False, self.gate.proxies)
        ours._path = request.path_info
        is_exempt = self.exemptions and self.may_be_exempt(request)
        permit = self.gate.receive(ours, self.adapter, is_exempt)
        if is_exempt:
            note_unchecked(permit)
        if permit.waiting or permit.refusal is not None:
            return self.adapter.call(permit, request, self.get_response)
        refusal_log = open_refusal_log(True)
        try:
            response = self.get_response(request)
            if is_plain(response):
                return conclude(permit, response)
            return self.adapter.follow(permit, request, response, refusal_log.errors)
        except BaseException as error:
            self.adapter.fail(permit, error)
            raise
        finally:
            leave(refusal_log)
            ours.drop(CONTEXT_KEY)


cdef object _call_layer(self, Arguments* args, size_t nargsf, PyObject* names):
    if is_plain_call(self, Layer, nargsf, names, 1):
        return (<Layer>self).serve(<object>args[0])
    return call_with(self.__call__, args, nargsf, names)


@cython.final
@cython.freelist(8)
cdef class Notes:
    """Within it, the refusals that are made are kept in `errors`."""

    cdef RefusalLog refusal_log

    def __enter__(self):
        self.refusal_log = open_refusal_log(False)
        return self.refusal_log

    def __exit__(self, kind, error, traceback):
        leave(self.refusal_log)


cpdef note_unchecked(Permit permit):
    """For a request that the adapter has called exempt, unless the gate knew better."""
    if not (permit.is_for_view or permit.request.other_methods()):
        permit.request.put(UNCHECKED, True)


def admit_late(RequestContext context not None):
    """Pass an unchecked request through the gate. Its first permit takes this one over."""
    context.request.drop(CONTEXT_KEY)
    permit = context.gate.receive(context.request, context.adapter, False)
    context.request.raw.setdefault(VIEW_PERMITS, []).append(permit)
    return permit


cpdef bint is_plain(response) except -1:
    """Whether a response is whole, and cannot stand for a refusal."""
    return not getattr(response, "streaming", True) and response.status_code != 500


cpdef conclude(Permit permit, response):
    """Give a response the permit's headers. Unless it streams, the request is then finished."""
    if permit.request._has_deposit:
        size = [] if response.streaming else [("Content-Length", str(len(response.content)))]
        settle_preflight(permit, response.status_code, [*response.items(), *size])
    _add_limits(permit, response.headers)
    if permit.watches and not response.streaming:
        permit.finish(response.status_code, None, True)
    return response


cdef int _add_limits(Permit permit, given) except -1:
    """Ours are sound, and the checks of ``setdefault`` would cost more than the rest."""
    cdef list headers = []
    cdef tuple header
    permit.add_headers_to(headers, False)
    store = getattr(given, "_store", None)  # private, so all must work without it
    for header in headers:
        if type(store) is dict:
            lower = LOWER.get(header[0]) or LOWER.setdefault(header[0], header[0].lower())
            (<dict>store).setdefault(lower, header)
        else:
            given.setdefault(*header)
    return 0
