"""Parses the ``zookeeper`` setting. No error quotes a value, since it may hold a password."""

import importlib.util
import inspect
import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from kazoo.client import KazooClient
from kazoo.security import ACL, CREATOR_ALL_ACL

from pyguard.config import values
from pyguard.config.durations import SECOND, duration
from pyguard.config.errors import quotes_hint, suggest

_FORM = 'write it as "zk1:2181,zk2:2181", with "user:password@" before or "/chroot" after'
# Options that users cannot set. Without randomize_hosts, each client might pick one dead server.
_RESERVED = {"self", "kwargs", "client_id", "handler", "read_only", "logger", "randomize_hosts"}
_SERVER = r"(?:\[([0-9A-Fa-f:.]+)\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)(?::([0-9]{1,5}))?"
_FILES = ("ca", "certfile", "keyfile")
_OPTIONS = [
    name
    for name in inspect.signature(KazooClient.__init__).parameters
    if name not in _RESERVED and not name.endswith("_retry")
]


class Ensemble(NamedTuple):
    options: dict[str, Any]  # for KazooClient
    chroot: str

    def __repr__(self) -> str:
        return "<Ensemble>"


def _is_server(text: str) -> bool:
    if not (found := re.fullmatch(_SERVER, text)):
        return False
    try:
        ipaddress.IPv6Address(found[1] or "::")
    except ValueError:
        return False
    return 0 < int(found[2] or 1) < 65536


def _split(text: str) -> tuple[str, str, str]:
    """Split a connection string into the login, the servers and the chroot."""
    login, _, rest = re.sub(r"(?i)^(zk|zookeeper)://", "", text.strip()).rpartition("@")
    hosts, slash, chroot = rest.partition("/")
    servers = [each.strip() for each in hosts.split(",") if each.strip()]
    if not servers or not all(map(_is_server, servers)):
        raise ValueError(f"a host or a port is bad; {_FORM}")
    if login and ":" not in login:
        raise ValueError(f"the login has no password; {_FORM}")
    chroot = (slash + chroot).rstrip("/")
    if "," in chroot:
        raise ValueError("give the chroot once, after the last server")
    if not re.fullmatch(r"(/(?!\.\.?(/|$))[!-.0-~]+)*", chroot):
        raise ValueError("the chroot is not a path")
    return unquote(login), ",".join(servers), chroot


def _logins(value: Any) -> list[tuple[str, str]]:
    if not isinstance(value, list | tuple | set) or not all(
        isinstance(pair, list | tuple) and [type(part) for part in pair] == [str, str]
        for pair in value
    ):
        raise ValueError('auth_data must be like [("digest", "user:password")]')
    return [(scheme, credential) for scheme, credential in value]


def _check_access(options: dict[str, Any]) -> None:
    acl = options.get("default_acl") or []
    if not isinstance(acl, list | tuple) or not all(isinstance(each, ACL) for each in acl):
        raise ValueError("default_acl must be a list of kazoo.security.ACL")
    if (sasl := options.get("sasl_options")) is not None:
        if not isinstance(sasl, dict) or "mechanism" not in sasl:
            raise ValueError('sasl_options must be a dict with a "mechanism"')
        if not importlib.util.find_spec("puresasl"):
            raise ValueError("sasl_options needs a package that is missing; install kazoo[sasl]")


def tls_context(options: Mapping[str, Any]) -> ssl.SSLContext:
    """Build the TLS context. kazoo's would trust system CAs beside ``ca``, and need a keyfile."""
    ca, certfile, keyfile = map(options.get, _FILES)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = options["check_hostname"]
    if not options.get("verify_certs", True):
        context.verify_mode = ssl.CERT_NONE
    try:
        if ca:
            context.load_verify_locations(ca)
        else:
            context.load_default_certs()
    except (OSError, TypeError):
        raise ValueError("the ca file cannot be read, or is not PEM") from None
    try:
        if certfile or keyfile:  # with no password at all, OpenSSL would ask on the terminal
            password = options.get("keyfile_password") or ""
            context.load_cert_chain(certfile or "", keyfile or None, password)
    except (OSError, TypeError):
        raise ValueError(
            "certfile and keyfile cannot be read, are not a pair, or need another keyfile_password"
        ) from None
    return context


def _check_tls(options: dict[str, Any]) -> None:
    for name in ("use_ssl", "verify_certs", "check_hostname"):
        if not isinstance(flag := options.get(name, False), bool):
            raise ValueError(f"{name} must be true or false{quotes_hint(flag, values.flag)}")
    if not options.get("use_ssl"):
        if any(map(options.get, _FILES)):
            raise ValueError("ca, certfile and keyfile have no effect without use_ssl")
        return
    verifies = options.get("verify_certs", True)
    if options.setdefault("check_hostname", verifies) and not verifies:
        raise ValueError("check_hostname needs verify_certs")
    tls_context(options)
    # Each connection reads them again, perhaps after a daemon has changed its directory.
    options |= {name: os.path.abspath(options[name]) for name in _FILES if options.get(name)}


def parse_ensemble(value: object) -> Ensemble:
    options: dict[str, Any] = dict(value) if isinstance(value, Mapping) else {"hosts": value}
    for name in options:
        if name not in _OPTIONS:
            raise ValueError(f"unknown option {name!r}; {suggest(str(name), _OPTIONS)}")
    hosts = options.get("hosts")
    if isinstance(hosts, list | tuple):
        hosts = ",".join(map(str, hosts))
    if not isinstance(hosts, str):
        raise ValueError(f'{_FORM}; or give a dict of kazoo\'s options, with "hosts"')
    login, options["hosts"], chroot = _split(hosts)
    options["auth_data"] = _logins(options.get("auth_data") or [])
    if login:
        options["auth_data"].append(("digest", login))
    if options["auth_data"] or options.get("sasl_options"):
        options.setdefault("default_acl", CREATOR_ALL_ACL)
    try:
        options["timeout"] = duration(SECOND // 10, 600 * SECOND)(options.get("timeout", 10)) / 1e9
    except ValueError as error:
        raise ValueError(f"timeout {error}") from None
    _check_access(options)
    _check_tls(options)
    return Ensemble(options, chroot)
