"""Reads the header lines of an ASGI scope. Servers give a list of tuples; any sequences will do."""


cdef inline list header_lines(dict scope):
    lines = scope.get("headers")
    return <list>lines if type(lines) is list else list(lines or ())


cdef inline Py_ssize_t name_size(line) except -1:
    """The length of a line's name, by which most lines can be passed over."""
    name = (<tuple>line)[0] if type(line) is tuple else line[0]
    return len(<bytes>name) if type(name) is bytes else len(name)
