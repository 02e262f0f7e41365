"""redis-py connections whose sockets notice if the process closes them: see ``sockets.py``."""

import socket
from typing import Any

from redis.connection import Connection, UnixDomainSocketConnection

from pyguard._runtime.sockets import OwnedSocket, connect


def open_tcp(connection: Connection) -> OwnedSocket:
    sock = connect(connection.host, connection.port, connection.socket_timeout)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in connection.socket_keepalive_options.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


class TCPConnection(Connection):
    def _connect(self) -> Any:
        return open_tcp(self)


class UnixConnection(UnixDomainSocketConnection):
    def _connect(self) -> Any:
        return OwnedSocket(super()._connect())  # type: ignore[no-untyped-call]
