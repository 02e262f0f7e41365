"""A rule's `per_key` as a flat table: a lookup misses the cache once, not several times."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from .rate cimport Rate


@cython.final
@cython.no_gc
cdef class NamedRates:
    """Made from a mapping of each key's hash to its rates."""

    def __cinit__(self, per_key):
        cdef uint64_t key, i
        self.mask = (1 << (2 * len(per_key)).bit_length()) - 1
        self.cells = <Cell*>PyMem_Calloc(self.mask + 1, sizeof(Cell))
        if self.cells == NULL:
            raise MemoryError
        self.owned = {}
        for key, given in per_key.items():
            rates = tuple([<Rate?>rate for rate in given])
            rates = self.owned.setdefault(rates, rates)
            i = key & self.mask
            while self.cells[i].rates != NULL:
                i = (i + 1) & self.mask
            self.cells[i] = Cell(key, <PyObject*>rates)

    def __dealloc__(self):
        PyMem_Free(self.cells)
