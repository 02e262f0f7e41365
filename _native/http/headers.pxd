from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF

from ..ratelimit.charges cimport Charge


cdef extern from "Python.h":
    ctypedef struct PyVarObject
    void set_size "Py_SET_SIZE"(PyVarObject* sized, Py_ssize_t size)

cdef enum:
    MAX_HEADERS = 3

cdef enum Style:
    NO_HEADERS
    IETF
    LEGACY


cdef int add_headers(
    list headers, Style style, bint binary, const Charge* charges, size_t count, bint refused
) except -1


cdef inline list with_room(object headers):
    """Copy the app's headers into a list with spare capacity for ours."""
    cdef Py_ssize_t size, i
    cdef list copy
    if type(headers) is not list:
        return list(headers)
    size = len(<list>headers)
    copy = PyList_New(size + MAX_HEADERS)
    for i in range(size):
        header = (<list>headers)[i]
        Py_INCREF(header)
        PyList_SET_ITEM(copy, i, header)
    set_size(<PyVarObject*>copy, size)
    return copy
