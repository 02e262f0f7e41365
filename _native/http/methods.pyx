"""Finds what a request may count as besides its method: override methods, and a WebSocket."""

from .lines cimport header_lines, name_size

from urllib.parse import unquote_plus

# Among a rule's methods, this means a handshake. It never means a request that names it.
WEBSOCKET = "WEBSOCKET"

cdef tuple WSGI_NAMES = (
    "HTTP_X_HTTP_METHOD_OVERRIDE", "HTTP_X_HTTP_METHOD", "HTTP_X_METHOD_OVERRIDE")
cdef tuple ASGI_NAMES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
cdef frozenset NO_METHODS = frozenset()


cdef list _in_query(str query):
    fields = [field.partition("=") for field in query.split("&")]
    return [unquote_plus(value) for name, _, value in fields
            if unquote_plus(name).lower() == "_method"]


cdef bint _may_name_one(str query) except -1:
    """Whether a field's name starts as `_method` must. Unlike `_=1` and `_page=2`, few do."""
    cdef Py_UCS4 before = "&", last = "&"
    for letter in query:
        if last == "&" and letter == "%" or before == "&" and last == "_" and letter in "mM%":
            return True
        before, last = last, letter
    return False


cdef frozenset named_methods(dict fields, bint asgi, str query):
    """Return every override method, in upper case. Override layers disagree on which one counts."""
    cdef list found = _in_query(query) if _may_name_one(query) else None
    cdef Py_ssize_t size
    if asgi:
        for line in header_lines(fields):
            size = name_size(line)
            if (size in (22, 13, 17) and line[0][0] in (120, 88)  # "x", in either case
                    and line[0].lower().replace(b"_", b"-") in ASGI_NAMES):
                found = found or []
                found.append(line[1].decode("latin-1"))
    else:
        for name in WSGI_NAMES:
            if name in fields:
                found = found or []
                found.append(str(fields[name]))
    if not found:
        return NO_METHODS
    return frozenset([method.strip().upper() for method in ",".join(found).split(",")]) - {""}


cdef bint is_handshake(dict fields, bint asgi) except -1:
    """Whether the request may open a WebSocket. Under WSGI, that is only the client's claim.

    The app upgrades there, and libraries differ in what they require: simple-websocket takes any
    method, and uWSGI needs only the key. So either header is enough.
    """
    if asgi:
        return fields.get("type") == "websocket"
    return ("HTTP_SEC_WEBSOCKET_KEY" in fields
            or "websocket" in str(fields.get("HTTP_UPGRADE", "")).lower())
