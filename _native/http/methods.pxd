cdef frozenset named_methods(dict fields, bint asgi, str query)
