cimport cython
from libc.stdint cimport uint64_t


cdef enum:
    DEEPEST = 64  # segments of a pattern


cdef struct Segment:
    Py_ssize_t start, size
    uint64_t digest


cdef struct Segments:
    # Those that are not empty, as far as any pattern can tell.
    Segment items[DEEPEST + 2]
    Py_ssize_t count
    bint has_dots  # one of them, however far along, is "." or ".."
    bint has_gap  # "//"
    bint has_junk  # a byte that was not UTF-8


@cython.final
cdef class Match:
    cdef Py_ssize_t rule
    cdef object pattern
    cdef bint has_params
    cdef str path  # the reading that fits, if it has params

    cdef bint is_rest(self, str name) except -1
    cdef str param(self, str name)
    cdef bint is_last(self, str name) except -1


@cython.final
cdef class Paths:
    cdef str segment
    cdef uint64_t digest
    cdef list literals
    cdef Py_ssize_t literal_count
    cdef Paths wildcard
    cdef list ending
    cdef list continuing

    cdef Py_ssize_t place_of(self, str path, const Segment* segment) except -1
    cdef Paths literal(self, str text)
    cdef int collect(
        self, str path, const Segments* segments, Py_ssize_t depth, list found
    ) except -1
    cdef int collect_formats(self, str path, Segments* segments, list found) except -1
    cdef int match_loosely(self, str path, list found) except -1
    cdef bint matches_strictly(self, str path) except -1
