"""redis-py connections whose sockets notice if the process closes them: see ``sockets.py``."""

import inspect
import socket
import ssl
from typing import Any

from redis.connection import Connection, SSLConnection, UnixDomainSocketConnection
from redis.exceptions import ConnectionError

from pyguard._runtime.sockets import OwnedSocket, connect, start_tls

TLS_OPTIONS = {
    name for name in inspect.signature(SSLConnection).parameters if name.startswith("ssl_")
}
# An idle host makes no calls, and firewalls forget a silent connection. These probe one after 30 s,
# and end it after 30 more. macOS calls the first TCP_KEEPALIVE.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_IP_ADDRESS_MISMATCH = 64  # OpenSSL's X509_V_ERR_IP_ADDRESS_MISMATCH


def _open_tcp(connection: Connection) -> OwnedSocket:
    sock = connect(connection.host, connection.port, connection.socket_timeout)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return sock


class TCPConnection(Connection):
    def _connect(self) -> Any:
        return _open_tcp(self)


class UnixConnection(UnixDomainSocketConnection):
    def _connect(self) -> Any:
        return OwnedSocket(super()._connect())  # type: ignore[no-untyped-call]


class TLSConnection(SSLConnection):
    """Trusts only the given CA. redis-py would trust the system's as well.

    A cluster's nodes may give only their IP addresses, with a certificate for the name that led to
    them. That name is ``cluster_name``.
    """

    cluster_name: str | None = None

    def _connect(self) -> Any:
        context, unrevoked = self._context(), self._unrevoked_certificate()
        try:
            secure = start_tls(_open_tcp(self), context, self.host)
        except ssl.SSLCertVerificationError as error:
            if not self.cluster_name or error.verify_code != _IP_ADDRESS_MISMATCH:
                raise
            secure = start_tls(_open_tcp(self), context, self.cluster_name)
        if unrevoked not in (None, secure.getpeercert(binary_form=True)):
            secure.close()
            raise ConnectionError("the certificate is not the one that OCSP has checked")
        return secure

    def _context(self) -> ssl.SSLContext:
        """Build the TLS context. Older versions of redis-py lack the last four settings."""
        context = ssl.create_default_context(
            cafile=self.ca_certs or None, capath=self.ca_path or None, cadata=self.ca_data or None
        )
        context.check_hostname = self.check_hostname and self.cert_reqs != ssl.CERT_NONE
        context.verify_mode = self.cert_reqs
        if self.certfile or self.keyfile:
            context.load_cert_chain(self.certfile, self.keyfile, self.certificate_password)
        for flag in getattr(self, "ssl_include_verify_flags", None) or ():
            context.verify_flags |= flag
        for flag in getattr(self, "ssl_exclude_verify_flags", None) or ():
            context.verify_flags &= ~flag
        if (version := getattr(self, "ssl_min_version", None)) is not None:
            context.minimum_version = version
        if ciphers := getattr(self, "ssl_ciphers", None):
            context.set_ciphers(ciphers)
        return context

    def _unrevoked_certificate(self) -> bytes | None:
        """The certificate that passed OCSP, if enabled. redis-py checks only its own sockets."""
        if not (self.ssl_validate_ocsp or self.ssl_validate_ocsp_stapled):
            return None
        checked: ssl.SSLSocket
        with super()._connect() as checked:  # type: ignore[no-untyped-call]
            return checked.getpeercert(binary_form=True)
