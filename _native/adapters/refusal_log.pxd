cimport cython


@cython.final
cdef class RefusalLog:
    cdef readonly list errors  # the latest last; None if there are none
    cdef bint is_open
    cdef object token  # restores the log of an outer adapter

    cpdef close(self)


cpdef RefusalLog open_refusal_log(bint reuse)
cdef int close_refusal_log(RefusalLog refusal_log) except -1
