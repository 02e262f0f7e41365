"""The path of a served request through middleware that maps a request to a response.

Its requests have Django's ``META`` and ``path_info``, and its responses Django's ``headers``.
"""

from .gate cimport Gate
from .permit cimport Permit
from .request cimport Request, new_request

from .gate import VISIT as _VISIT

cdef str VISIT = _VISIT
cdef dict LOWER = {}  # the few names of our headers


cdef class Layer:
    """The compiled part of ``GuardMiddleware``, which supplies the methods for slow paths."""

    cdef public object get_response
    cdef public object _plain_kind  # the class of request that needs no more than this, or None
    cdef object front, is_exempt
    cdef Gate gate

    def __init__(self, get_response, Gate gate not None, front, list is_exempt not None):
        """`is_exempt` is empty, until some view is exempt and it gains a test of requests."""
        self.get_response = get_response
        self.gate = gate
        self.front = front
        self.is_exempt = is_exempt

    def __call__(self, request):
        cdef Request ours
        cdef Permit permit
        if type(request) is not self._plain_kind:
            return self._call(request)
        ours = new_request(request.META, False, self.gate.proxies)
        ours._path = request.path_info
        permit = self.gate.receive(
            ours, self.front, self.is_exempt and (<list>self.is_exempt)[0](request))
        if permit.waiting or permit.refusal is not None:
            return self._serve(permit, request)
        try:
            response = self.get_response(request)
            add_limits(permit, response)
            return self._watch(permit, response) if permit.watches else response
        except BaseException as error:
            permit.finish(0, error, False)
            raise
        finally:
            ours.drop(VISIT)


cpdef add_limits(Permit permit, response):
    """Ours are sound, and the checks of ``headers.setdefault`` would cost more than the rest."""
    cdef dict store = response.headers._store
    cdef list headers = []
    cdef tuple header
    permit.add_headers_to(headers, False)
    for header in headers:
        name = header[0]
        store.setdefault(LOWER.get(name) or LOWER.setdefault(name, name.lower()), header)
