from cpython.object cimport PyObject


cdef extern from "vectorcall.h":
    ctypedef PyObject* Arguments "PyObject *const"

    void call_directly "pg_call_directly"(object self, void** field, void* function)
    bint is_direct_call "pg_is_plain_call"(
        object self, object base, size_t nargsf, PyObject* names, Py_ssize_t count)
    object as_own_method "pg_as_own_method"(object kind, object method)
    object call_with "PyObject_Vectorcall"(
        object function, Arguments* args, size_t nargsf, PyObject* names)
