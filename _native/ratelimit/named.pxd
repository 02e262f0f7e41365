cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef struct Cell:
    uint64_t key
    PyObject* rates  # borrowed; NULL in a free cell


@cython.final
@cython.no_gc
cdef class NamedRates:
    cdef Cell* cells
    cdef uint64_t mask
    cdef dict owned  # each distinct tuple of rates, to itself


cdef inline tuple rates_of(NamedRates named, uint64_t key):
    """The key's own rates, or None."""
    cdef uint64_t i = key & named.mask
    while named.cells[i].rates != NULL:
        if named.cells[i].key == key:
            return <tuple>named.cells[i].rates
        i = (i + 1) & named.mask
    return None
