cimport cython


@cython.final
cdef class Match:
    cdef Py_ssize_t rule  # its index in the rule set
    cdef object pattern
    cdef bint has_params
    cdef list segments  # of the request's path, if the pattern has params

    cdef bint is_rest(self, str name) except -1
    cdef str param(self, str name)
    cdef bint is_last(self, str name) except -1


@cython.final
cdef class Paths:
    cdef dict literals  # the child for each literal segment
    cdef Paths wildcard  # the child for a placeholder
    cdef list ending  # a Match for each pattern that ends here
    cdef list continuing  # and for each that accepts any rest from here

    cdef int collect(self, list segments, Py_ssize_t depth, list params, list found) except -1
    cdef int collect_formats(self, list segments, list found) except -1
    cdef int match_loosely(self, str path, list found) except -1
    cdef bint matches_strictly(self, str path) except -1
