cimport cython


@cython.final
cdef class Match:
    cdef Py_ssize_t rule
    cdef object pattern
    cdef list segments


@cython.final
cdef class Paths:
    cdef dict literals
    cdef Paths wildcard
    cdef list ending
    cdef list continuing

    cdef int collect(self, list segments, Py_ssize_t depth, list found) except -1
    cdef int match_loosely(self, str path, list found) except -1
    cdef bint matches_strictly(self, str path) except -1
