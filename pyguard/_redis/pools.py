"""Reads the address, login and TLS settings of a user's redis-py pool, sync or asyncio.

What cannot be copied raises ``ValueError``: leaving it out could send a password in plain text.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from pyguard._redis.connections import TLS_OPTIONS

Options = dict[str, Any]  # arguments for one redis-py connection, and "ssl"

_ENCODING = {"encoding": "utf-8", "encoding_errors": "strict"}  # of the login; with the defaults
IN_QUERY = {"db", "username", "password", "client_name", *_ENCODING}
_COPIED = IN_QUERY | {"host", "port", "path", "credential_provider"}
_LIBRARIES = ("redis", "valkey")
# The methods that open a connection's socket, or log in on it.
_STEPS = {"_connect", "_connection_arguments", "_wrap_socket_with_ssl", "_build_ssl_context"}
_STEPS |= {"connect", "connect_check_health", "on_connect", "on_connect_check_health"}
_ADVICE = "give a URL, or a client with redis-py's own connections"


def copied_options(given: Options, *, is_tls: bool) -> Options:
    options = {
        name: given[name] for name in _COPIED if given.get(name) not in (None, _ENCODING.get(name))
    }
    if not is_tls:
        return options
    tls = {name: given[name] for name in given if name.startswith("ssl_")}
    tls = {name: value for name, value in tls.items() if value is not None}
    if unknown := sorted(name for name in tls.keys() - TLS_OPTIONS if tls[name]):
        raise ValueError(f"the client's {unknown[0]} cannot be copied; {_ADVICE}")
    if given.get("ssl_cert_reqs", "") is None:  # redis-py's way to say "none"
        tls["ssl_cert_reqs"] = "none"
    return options | {name: tls[name] for name in tls.keys() & TLS_OPTIONS} | {"ssl": True}


def _is_stock(kind: object) -> bool:
    return isinstance(kind, type) and kind.__module__.partition(".")[0] in _LIBRARIES


def _is_tls(kind: type) -> bool:
    modules = [sys.modules[base.__module__] for base in kind.__mro__ if _is_stock(base)]
    return any(issubclass(kind, getattr(module, "SSLConnection", ())) for module in modules)


def _settings_of(connection: Any) -> Options:
    """Read the settings off a connection. An asyncio one has those for TLS in ``ssl_context``."""
    found = {name: getattr(connection, name, None) for name in (*_COPIED, "redis_connect_func")}
    found |= {name: getattr(connection.encoder, name) for name in _ENCODING}
    tls = getattr(connection, "ssl_context", connection)
    for name in TLS_OPTIONS:
        found[name] = getattr(tls, name, getattr(tls, name.removeprefix("ssl_"), None))
    if tls is connection:  # where "password" is the login's
        found["ssl_password"] = getattr(connection, "certificate_password", None)
    return found


def _inspect(factory: Callable[..., Any], given: Options) -> tuple[type, Options]:
    """Build a custom connection without opening it, and return its class and settings."""
    try:
        connection = factory(**given)
    except Exception:
        connection = None  # the error may quote a password
    kind = type(connection)
    if not any(map(_is_stock, kind.__mro__)):
        raise ValueError(f"the client's connection_class makes no redis-py connection; {_ADVICE}")
    for base in kind.__mro__:
        if not _is_stock(base) and (steps := sorted(_STEPS & vars(base).keys())):
            raise ValueError(
                f"{kind.__name__} connects in its own way, with {steps[0]}(), which pyguard cannot "
                f"copy; {_ADVICE}"
            )
    return kind, _settings_of(connection)


def _log_in_then(function: Callable[[Any], object], connection: Any) -> None:
    connection.on_connect()
    function(connection)


def pool_options(pool: Any, cluster: Any = None) -> Options:
    """Copy the options of anything with a ``connection_class`` and ``connection_kwargs``."""
    kind, given = pool.connection_class, pool.connection_kwargs
    if not _is_stock(kind):
        kind, given = _inspect(kind, given)
    options = copied_options(given, is_tls=_is_tls(kind))
    log_in = given.get("redis_connect_func")
    if cluster is not None and log_in == cluster.on_connect:
        function = getattr(cluster, "user_on_connect_func", None)
        log_in = function and partial(_log_in_then, function)
    if log_in is None:
        return options
    if inspect.iscoroutinefunction(kind.connect):
        raise ValueError("an asyncio client's redis_connect_func cannot be run; give a sync client")
    return options | {"redis_connect_func": log_in}
