"""TLS connections that trust only the given CA. redis-py would trust the system's as well."""

import inspect
import ssl
from typing import Any

from redis.connection import SSLConnection
from redis.exceptions import ConnectionError

from pyguard._redis.connections import open_tcp
from pyguard._runtime.sockets import start_tls

TLS_OPTIONS = {
    name for name in inspect.signature(SSLConnection).parameters if name.startswith("ssl_")
}


class TLSConnection(SSLConnection):
    def _connect(self) -> Any:
        context, unrevoked = self._context(), self._unrevoked_certificate()
        secure = start_tls(open_tcp(self), context, self.host)
        if unrevoked not in (None, secure.getpeercert(binary_form=True)):
            secure.close()
            raise ConnectionError("the certificate is not the one that OCSP has checked")
        return secure

    def _context(self) -> ssl.SSLContext:
        """Build the TLS context. Older versions of redis-py lack the last four settings."""
        context = ssl.create_default_context(
            cafile=self.ca_certs or None, capath=self.ca_path or None, cadata=self.ca_data or None
        )
        context.check_hostname = self.check_hostname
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
