"""One view of a request, over a WSGI environ or an ASGI scope. Nothing is read until needed."""

cimport cython
from libc.stdint cimport uint32_t

from ..base.text cimport equals
from .address cimport format_address, parse_address, prefix_mask
from .lines cimport header_lines, name_size
from .methods cimport named_methods

from collections.abc import Mapping


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object)


@cython.final
cdef class HeaderName:
    def __init__(self, str name not None):
        key = name.upper().replace("-", "_")
        self.wsgi = key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else "HTTP_" + key
        self.asgi = name.lower().encode("latin-1", "replace")


cdef HeaderName FORWARDED_FOR = HeaderName("X-Forwarded-For")
cdef HeaderName FORWARDED = HeaderName("Forwarded")
cdef HeaderName REAL_IP = HeaderName("X-Real-IP")
cdef HeaderName ORIGIN = HeaderName("Origin")
cdef HeaderName REQUESTED_METHOD = HeaderName("Access-Control-Request-Method")
cdef HeaderName CONTENT_LENGTH = HeaderName("Content-Length")
cdef HeaderName TRANSFER_ENCODING = HeaderName("Transfer-Encoding")

# By convention, WSGI middleware that replaces the peer saves the environ's old values here.
cdef str ORIGINALS = "werkzeug.proxy_fix.orig"

cdef list _PRIVATE_REMOTE = [
    ("10.0.0.0", 8), ("172.16.0.0", 12), ("192.168.0.0", 16), ("100.64.0.0", 10),
    ("169.254.0.0", 16), ("fc00::", 7), ("fe80::", 10),
]
cdef Networks PRIVATE_REMOTE = Networks(_PRIVATE_REMOTE)
cdef Networks PRIVATE = Networks([*_PRIVATE_REMOTE, ("127.0.0.0", 8), ("::1", 128)])


cdef enum:
    SAMPLED_FROM = 1000  # direct requests


@cython.final
cdef class Proxies:
    """The proxies whose forwarding headers are trusted. `watch` handles the rare, slow cases."""

    def __init__(self, Networks trusted not None, trusts_unix, hops, int ipv6_prefix, watch,
                 client_header=None):
        self.trusted = trusted
        self.trusts_unix = trusts_unix
        self.hops = hops
        self.client_header = None if client_header is None else HeaderName(client_header)
        self.ipv6_mask = prefix_mask(ipv6_prefix)
        self.is_set = hops or trusts_unix or trusted.size
        self.watch = watch

    def request(self, raw, bint asgi, path=None):
        """Wrap an environ or scope. Pass `path` if the framework routes on a different one."""
        request = new_request(raw, asgi, self)
        if path is not None:
            request._path = _text(path)
        return request


cdef inline str _text(object value):
    if isinstance(value, str):
        return <str>value if type(value) is str else str.__str__(value)
    return (<bytes>value).decode("latin-1") if isinstance(value, bytes) else ""


cdef inline bint _has_name(line, bytes name) except -1:
    if name_size(line) != len(name):
        return False
    return line[0] == name or line[0].lower() == name


cdef str from_wsgi(str text):
    """WSGI gives bytes as latin-1; frameworks read them as UTF-8."""
    if PyUnicode_IS_ASCII(text):
        return text
    return text.encode("latin-1", "replace").decode("utf-8", "replace")


cdef Request new_request(object raw, bint asgi, Proxies proxies):
    cdef Request request = Request.__new__(Request)
    request.raw = raw
    request.fields = <dict>raw if type(raw) is dict else dict(raw)
    request.asgi = asgi
    request.proxies = proxies
    return request


@cython.final
@cython.freelist(8)
cdef class Request:
    """The request that a rule's callables receive. It is the same under WSGI and ASGI.

        Rule("scan", rate="5/second", key=lambda request: request.headers.get("X-Device-Id"))
    """

    def __init__(self, *args, **kwargs):
        raise TypeError("requests are made by the guard")

    @property
    def method(self):
        """The HTTP method, in upper case. A WebSocket handshake is a GET."""
        return self.shown_method or self.method_name()

    @property
    def path(self):
        """The decoded path, without the prefix at which the app is mounted."""
        return self.route()

    @property
    def client(self):
        """The client's address, behind any trusted proxies; ``None`` if it has none."""
        self.locate()
        return format_address(self.address) if self.has_address else None

    @property
    def headers(self):
        """A read-only mapping that ignores the case of names. Repeated headers are joined."""
        return Headers(self)

    @property
    def environ(self):
        """The WSGI environ; ``None`` under ASGI."""
        return None if self.asgi else self.raw

    @property
    def scope(self):
        """The ASGI scope; ``None`` under WSGI."""
        return self.raw if self.asgi else None

    cdef bint has(self, str key) except -1:
        return key in self.fields if self.raw is self.fields else key in self.raw

    cdef int put(self, str key, object value) except -1:
        if self.raw is self.fields:
            self.fields[key] = value
        else:
            self.raw[key] = value
        return 0

    cdef int drop(self, str key) except -1:
        if self.raw is self.fields:
            self.fields.pop(key, None)
        else:
            self.raw.pop(key, None)
        return 0

    cdef str method_name(self):
        cdef str method = _text(self.fields.get("method" if self.asgi else "REQUEST_METHOD"))
        if equals(method, b"GET") or equals(method, b"POST"):
            return method
        return method.upper() or "GET"

    cdef frozenset other_methods(self):
        """Return the override methods that the request names, other than its real method."""
        if self._other_methods is None:
            named = named_methods(self.fields, self.asgi, self.query())
            self._other_methods = named - {self.method_name()} if named else named
        return self._other_methods

    cdef str route(self):
        cdef str path, root
        if self._path is not None:
            return self._path
        if not self.asgi:
            path = from_wsgi(_text(self.fields.get("PATH_INFO")))
        else:
            path = _text(self.fields.get("path"))
            root = _text(self.fields.get("root_path"))
            if root and path.startswith(root):
                if len(path) == len(root) or path[len(root)] == "/":
                    path = path[len(root):]
                else:
                    # Some frameworks strip a prefix that ends inside a segment, and some do not.
                    self.other_path = path[len(root):]
        self._path = path or "/"
        return self._path

    cdef str query(self):
        return _text(self.fields.get("query_string" if self.asgi else "QUERY_STRING"))

    cdef str header(self, HeaderName name, str separator):
        """Return a header's value, or None. With no separator, return only its first line."""
        cdef list lines = None
        cdef str first = None
        if not self.asgi:
            value = self.fields.get(name.wsgi)
            return None if value is None else _text(value)
        for line in header_lines(self.fields):
            if not _has_name(line, name.asgi):
                continue
            if first is None:
                first = _text(line[1])
                if separator is None:
                    break
            else:
                lines = lines or [first]
                lines.append(_text(line[1]))
        return first if lines is None else separator.join(lines)

    cdef int locate(self) except -1:
        """Find the client's address: the peer, or else whom a trusted proxy names."""
        cdef Proxies proxies = self.proxies
        cdef str forwarded, peer
        if self.located:
            return 0
        self.located = True
        peer = _peer(self)
        if proxies.peers != REAL_PEER and _is_first_hop(self, peer):
            return _locate_despite_server(self)
        self.has_address = _parse_peer(peer, &self.address)
        if not (_trusts(proxies, self.has_address, self.address)
                or proxies.client_header is not None and _replaced_a_proxy(self)):
            proxies.direct += 1
            # After the first few, a sample will show a proxy as well as all of them would.
            if not (proxies.is_set or proxies.has_warned) and (
                    proxies.direct < SAMPLED_FROM or proxies.direct % 61 == 0):
                _warn_if_proxied(self)
            return 0
        self.from_proxy = True
        if proxies.client_header is not None:
            _read_client_header(self)
        else:
            forwarded = self.header(FORWARDED_FOR, ",")
            if forwarded:
                proxies.lacked_header = False
                return _walk_forwarded_for(self, forwarded, proxies.trusted)
        if self.is_named:
            proxies.lacked_header = False
        elif not proxies.has_warned:
            is_first, proxies.lacked_header = not proxies.lacked_header, True
            if proxies.watch.note_missing_header(self, is_first):
                proxies.has_warned = True
        return 0

    cdef bint is_from_proxy(self) except -1:
        self.locate()
        if self.from_proxy or self.had_first_hop:
            return self.from_proxy
        # An outer layer may have trusted the peer and replaced it with the client.
        return ORIGINALS in self.fields or self.proxies.is_set and self.is_peer_replaced()

    cdef bint is_proxys_own(self) noexcept:
        """Whether the address that `locate` found is a trusted proxy's, however many hops away.

        A CDN may name an address of its own in `client_header`, for a customer's script.
        """
        return not self.is_named and self.proxies.trusted.contains(self.address)

    cdef bint is_peer_replaced(self) except -1:
        """Whether the server took the peer from X-Forwarded-For. ASGI servers then give port 0."""
        if self.had_first_hop or not self.asgi:
            return self.had_first_hop
        client = self.fields.get("client") or ("", None)
        return (client[len(client) - 1] == 0 and len(_peer(self))
                and _peer(self) in (self.header(FORWARDED_FOR, ",") or ""))

    cdef bint is_preflight(self) except -1:
        """Whether it looks like a CORS preflight, which has no body and no override method."""
        if not self.asgi and REQUESTED_METHOD.wsgi not in self.fields:  # the cheapest test
            return False
        return (
            equals(self.method_name(), b"OPTIONS")
            and self.header(ORIGIN, None) is not None
            and self.header(REQUESTED_METHOD, None) is not None
            and not (self.runs_view or self.has_body() or self.other_methods())
        )

    cdef bint has_body(self) except -1:
        return (self.header(CONTENT_LENGTH, None) not in (None, "", "0")
                or self.header(TRANSFER_ENCODING, None) is not None)


cdef inline str _peer(Request request):
    if request.asgi:
        client = request.fields.get("client")
        if type(client) is tuple and len(<tuple>client):
            return _text((<tuple>client)[0])
        return _text(client[0]) if client else ""
    return _text(request.fields.get("REMOTE_ADDR"))


cdef inline bint _parse_peer(str peer, Address* address) except -1:
    # uWSGI gives 0.0.0.0 for a peer on a Unix socket.
    return parse_address(peer, address) and not (<uint32_t>address.low == 0 and peer == "0.0.0.0")


cdef inline bint _trusts(Proxies proxies, bint has_address, Address peer) noexcept:
    if proxies.hops:
        return True
    return proxies.trusted.contains(peer) if has_address else proxies.trusts_unix


cdef bint _replaced_a_proxy(Request request) except -1:
    """Whether the server or an outer layer replaced a peer that is known to be a trusted proxy."""
    cdef Address address = request.address
    cdef bint has_address
    originals, peer = request.fields.get(ORIGINALS), None
    if isinstance(originals, dict):
        peer = _text(originals.get("REMOTE_ADDR"))
    elif request.is_peer_replaced():
        peer = request.proxies.watch.real_peer(request._receive)
    if peer is None:
        return False
    has_address = _parse_peer(peer, &address)
    return _trusts(request.proxies, has_address, address)


cdef int _read_client_header(Request request) except -1:
    """Take the address in `client_header`, unless that is missing, repeated or junk."""
    cdef str text = request.header(request.proxies.client_header, ",")
    cdef Address address = request.address
    if text is None or "," in text:
        return 0
    if request.proxies.client_header.wsgi == "HTTP_CLOUDFRONT_VIEWER_ADDRESS":
        text = text.rpartition(":")[0]  # it always has a port, and no brackets around IPv6
    if parse_address(text.strip(), &address):
        request.address = address
        request.has_address = request.is_named = True
    return 0


cdef int _walk_forwarded_for(Request request, str forwarded, Networks trusted) except -1:
    cdef Py_ssize_t start, end = len(forwarded), hops = 0
    while end > 0:
        start = forwarded.rfind(",", 0, end)
        hop = forwarded[start + 1:end].strip()
        end = start
        hops += 1 if hop else 0
        if hop and hops >= request.proxies.hops:
            request.has_address = parse_address(hop, &request.address)
            if not (request.has_address and trusted.contains(request.address)):
                break
    return 0


cdef bint _is_first_hop(Request request, str peer) except -1:
    """Whether the server replaced the peer with the first X-Forwarded-For entry, which is
    forgeable.

    The request alone cannot prove that, since a direct client can start the header with its own
    address. It can disprove it, which saves inspecting the server.
    """
    cdef Proxies proxies = request.proxies
    cdef str first, forwarded = request.header(FORWARDED_FOR, ",")
    cdef Address address
    if forwarded is not None:
        first = forwarded.partition(",")[0].strip()
        if peer not in first and first.isascii() and parse_address(first, &address):
            if proxies.peers == UNKNOWN:
                proxies.peers = REAL_PEER
            return False
    if proxies.peers == UNKNOWN and (forwarded is not None or proxies.direct >= SAMPLED_FROM):
        proxies.peers = FIRST_HOP if proxies.watch.server_takes_first_hop() else REAL_PEER
    return proxies.peers == FIRST_HOP and forwarded is not None


cdef int _locate_despite_server(Request request) except -1:
    """Find the client although the server replaced the peer. An unknown peer counts as a proxy."""
    cdef Proxies proxies = request.proxies
    peer = proxies.watch.real_peer(request._receive)
    request.had_first_hop = True
    request.has_address = parse_address(peer or "", &request.address)
    if proxies.is_set:
        request.from_proxy = peer is None or _trusts(proxies, request.has_address, request.address)
        if request.from_proxy and proxies.client_header is not None:
            _read_client_header(request)
        elif request.from_proxy:
            _walk_forwarded_for(request, request.header(FORWARDED_FOR, ","), proxies.trusted)
    elif not request.has_address or PRIVATE.contains(request.address):
        _walk_forwarded_for(request, request.header(FORWARDED_FOR, ","), PRIVATE_REMOTE)
    return 0


cdef int _warn_if_proxied(Request request) except -1:
    if request.has_address and not PRIVATE.contains(request.address):
        return 0
    if (request.header(FORWARDED_FOR, None) or request.header(FORWARDED, None)
            or request.header(REAL_IP, None)) and not (
            request.is_from_proxy() or request.is_peer_replaced()):
        request.proxies.has_warned = True
        request.proxies.watch.warn_of_untrusted_proxy()
    return 0


cdef dict _header_names(Request request):
    if request.asgi:
        # Cached, or iterating over the headers would take quadratic time.
        request.listed = listed = {}
        for name, value in header_lines(request.fields):
            listed.setdefault(_text(name).lower(), []).append(_text(value))
        return listed
    return {
        key.removeprefix("HTTP_").replace("_", "-").lower(): None
        for key in request.fields
        if key.startswith("HTTP_") or key in ("CONTENT_TYPE", "CONTENT_LENGTH")
    }


class Headers(Mapping):
    __slots__ = ("_request",)

    def __init__(self, Request request not None):
        self._request = request

    def __getitem__(self, str name not None):
        cdef Request request = self._request
        cdef str separator = "; " if name.lower() == "cookie" else ","
        if request.listed is not None and name in request.listed:
            return separator.join(request.listed[name])
        value = request.header(HeaderName(name), separator)
        if value is None:
            raise KeyError(name)
        return value

    def __iter__(self):
        return iter(_header_names(self._request))

    def __len__(self):
        return len(_header_names(self._request))
