cimport cython


@cython.final
cdef class RefusalLog:
    cdef readonly list errors  # the latest last; None if there are none
    cdef bint is_open
    cdef object token  # restores the list of an adapter further out

    cpdef close(self)


cdef RefusalLog open_refusal_log(bint reuse)
cdef int leave(RefusalLog refusal_log) except -1
