"""The client's side of HTTP/1.1 on loopback, over sockets that never block."""

import errno
import socket
import ssl
import time
from contextlib import suppress
from typing import NamedTuple

from .apps.records import GIVES_UP
from .traffic import Arrival

ETHERNET_SEGMENT = 1448  # loopback's are 64 KB, which hides how a body arrives
IP_BIND_ADDRESS_NO_PORT = 24  # leaves the port to connect(), which can reuse more of them
SLOW_LINK_BUFFER = 65536


class Endpoint(NamedTuple):
    address: tuple[str, int] | str  # text for a Unix socket
    tls: ssl.SSLContext | None = None


def address_of(client: int) -> str:
    return socket.inet_ntoa((0x7F000001 + client).to_bytes(4))


def connect(endpoint: Endpoint, arrival: Arrival) -> socket.socket | None:
    """``None`` if it fails at once, as it does when a Unix socket's backlog is full."""
    family = socket.AF_UNIX if isinstance(endpoint.address, str) else socket.AF_INET
    connection = socket.socket(family)
    connection.setblocking(False)
    if family == socket.AF_INET:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if arrival.size:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, ETHERNET_SEGMENT)
        if arrival.skew is None:
            connection.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
            connection.bind((address_of(arrival.client), 0))
    if arrival.spread:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SLOW_LINK_BUFFER)
    if endpoint.tls:
        # The first send shakes hands.
        connection = endpoint.tls.wrap_socket(
            connection, server_hostname="localhost", do_handshake_on_connect=False
        )
    if connection.connect_ex(endpoint.address) in (0, errno.EINPROGRESS):
        return connection
    connection.close()
    return None


def is_open(idle: socket.socket) -> bool:
    with suppress(OSError):
        try:
            idle.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            return True
    return False


def request_head(arrival: Arrival, start: float) -> bytes:
    """``start`` is the monotonic clock at the start of the run."""
    target = f"{arrival.path}?{arrival.seconds}" if arrival.seconds else arrival.path
    lines = [f"{'POST' if arrival.size else 'GET'} {target} HTTP/1.1", "Host: localhost"]
    if not arrival.keep_alive:
        lines.append("Connection: close")
    if arrival.size:
        lines += ["Content-Type: application/octet-stream", f"Content-Length: {arrival.size}"]
    if arrival.skew is not None:
        lines.append(f"X-Forwarded-For: 10{address_of(arrival.client).removeprefix('127')}")
        lines.append(f"X-Request-Start: t={time.time() + arrival.skew:.3f}")
    if arrival.is_traced:
        lines.append(f"{GIVES_UP}: {start + arrival.due + arrival.timeout}")
    return "\r\n".join([*lines, "", ""]).encode()


class Answer(NamedTuple):
    status: int
    body: bytes
    closes: bool


def parse_answer(received: bytes, *, has_ended: bool) -> Answer | None:
    """``None`` until all of it has come. A chunked body keeps its framing."""
    head, blank_line, body = received.partition(b"\r\n\r\n")
    head = head.lower()
    if length := head.partition(b"content-length:")[2].partition(b"\r")[0].strip():
        is_whole = bool(blank_line) and len(body) >= int(length)
    elif b"transfer-encoding: chunked" in head:
        is_whole = body.endswith(b"0\r\n\r\n")
    else:
        is_whole = bool(blank_line) and has_ended
    return Answer(int(head[9:12]), body, b"connection: close" in head) if is_whole else None
