/* Vectorcall (PEP 590) and specialised method calls, which Cython does not give to a class. */
#ifndef PYGUARD_VECTORCALL_H
#define PYGUARD_VECTORCALL_H

#include <Python.h>

/* Make `function` the vectorcall entry point of `self`. `field`, a member of `self`, holds it. */
static inline void pg_call_directly(PyObject *self, void **field, void *function) {
    PyTypeObject *type = Py_TYPE(self);
    *field = function;
    type->tp_vectorcall_offset = (char *)field - (char *)self;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
}

/* Whether a vectorcall has exactly `count` arguments, all positional, and is meant for the __call__
 * of `base`. A subclass, or a tracer that patches one, may have overridden that.
 */
static inline int pg_is_plain_call(
        PyObject *self, PyObject *base, size_t nargsf, PyObject *names, Py_ssize_t count) {
    return PyVectorcall_NARGS(nargsf) == count && names == NULL
        && Py_TYPE(self)->tp_call == ((PyTypeObject *)base)->tp_call;
}

/* Copy a compiled method to `type`: the interpreter does not specialise calls of inherited ones. */
static inline PyObject *pg_as_own_method(PyObject *type, PyObject *method) {
    if (!Py_IS_TYPE(method, &PyMethodDescr_Type)) return Py_NewRef(method);
    return PyDescr_NewMethod((PyTypeObject *)type, ((PyMethodDescrObject *)method)->d_method);
}

#endif
