cdef frozenset named_methods(dict fields, bint asgi, str query)
cdef bint is_handshake(dict fields, bint asgi) except -1
