cimport cython


@cython.final
cdef class Raised:
    cdef readonly list errors  # the latest last; None if there are none
    cdef bint is_open
    cdef object token  # restores the list of an adapter further out

    cpdef close(self)


cdef Raised open_raised(bint reuse)
cdef int leave(Raised raised) except -1
