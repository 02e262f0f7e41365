"""Where ZooKeeper is and how to log in. No message here quotes a value: it may hold a password."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from kazoo.client import KazooClient
from kazoo.security import CREATOR_ALL_ACL

from pyguard.config.durations import SECOND, duration
from pyguard.config.errors import suggest

_FORM = 'write it as "zk1:2181,zk2:2181", with "user:password@" before or "/chroot" after'
_OURS = {"self", "kwargs", "client_id", "handler", "read_only", "logger"}
_OPTIONS = [
    name
    for name in inspect.signature(KazooClient.__init__).parameters
    if name not in _OURS and not name.endswith("_retry")
]


class Ensemble(NamedTuple):
    options: dict[str, Any]  # for KazooClient
    chroot: str

    def __repr__(self) -> str:
        return "<Ensemble>"


def _split(text: str) -> tuple[str, str, str]:
    """The login, the servers and the chroot."""
    login, _, rest = re.sub(r"(?i)^(zk|zookeeper)://", "", text.strip()).rpartition("@")
    hosts, slash, chroot = rest.partition("/")
    servers = [each.strip() for each in hosts.split(",") if each.strip()]
    found = [re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]{1,5})?", each) for each in servers]
    if not found or not all(each and 0 < int((each[2] or ":1")[1:]) < 65536 for each in found):
        raise ValueError(f"a host or a port is bad; {_FORM}")
    if login and ":" not in login:
        raise ValueError(f"the login has no password; {_FORM}")
    chroot = (slash + chroot).rstrip("/")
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
    for name in ("ca", "certfile", "keyfile"):
        if options.get(name) and not os.access(str(options[name]), os.R_OK):
            raise ValueError(f"the {name} file cannot be read")
    return Ensemble(options, chroot)
