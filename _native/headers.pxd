from .charges cimport Charge


cdef enum Style:
    NO_HEADERS
    IETF
    LEGACY


cdef int add_headers(
    list headers, Style style, bint binary, const Charge* charges, size_t count, bint refused
) except -1
