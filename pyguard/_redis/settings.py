"""Where Redis is and how to log in, from a URL or from the user's own client.

No message here quotes any part of a URL: in one that is malformed, any part may be the password.
"""

import codecs
import os
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.credentials import CredentialProvider
from redis.exceptions import AuthenticationError, RedisError
from redis.retry import Retry

from pyguard._redis.connections import TLS_OPTIONS, TCPConnection, TLSConnection, UnixConnection
from pyguard._redis.pools import IN_QUERY, Options, copied_options, pool_options

_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"
_ESCAPE = "percent-encode any @ / ? # or % in the password"
_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
# These tune a client's waiting, pooling, reading and routing, which pyguard does in its own way.
_IGNORED = (
    r"socket_\w+|(?>\w*retry)\w*|timeout|max_connections|health_check_interval|protocol"
    r"|\w+_responses|lib_name|lib_version|family|single_connection_client|auto_close_connection_pool"
    r"|read_from_replicas|load_balancing_strategy|reinitialize_steps|dynamic_startup_nodes"
    r"|(?>\w+_full_coverage)\w*|topology_refresh_min_interval"
)
_SWITCHES = ("ssl", "ssl_check_hostname", "ssl_validate_ocsp", "ssl_validate_ocsp_stapled")
_BAD_VALUE = "the URL has an option with a bad value"


class FixedHost(NamedTuple):
    """A ``remap`` that changes an address's host and keeps its port."""

    host: str

    def __call__(self, address: tuple[str, int]) -> tuple[str, int]:
        return self.host, address[1]


class Deployment(NamedTuple):
    options: Options  # for a server that holds buckets
    sentinels: tuple[Options, ...] = ()
    service: str = ""
    seeds: tuple[tuple[str, int], ...] = ()  # of a cluster
    remap: Any = None  # a cluster client's address_remap, or a Sentinel's force_master_ip

    def options_at(self, address: tuple[str, int] | None) -> Options:
        """The options for the server at an address. None is the one that the settings name."""
        if address is None:
            return self.options
        options = self.options | {"host": address[0], "port": address[1]}
        options.pop("path", None)  # a node on a Unix socket redirects to others over TCP
        if options.get("ssl") and not self.sentinels:
            options["cluster_name"] = self.seeds[0][0] if self.seeds else self.options.get("host")
        return options

    def describe(self, error: Exception) -> str:
        """Describe an error for the log, on one line and with no password."""
        cause = str(error) or type(error).__name__
        # A server that does not know a command quotes the start of its arguments.
        cause = cause.partition(", with args beginning with")[0]
        if isinstance(error, AuthenticationError):
            cause = f"authentication failed: {cause}"
        for options in (self.options, *self.sentinels):
            if (password := options.get("password")) and isinstance(password, str | bytes):
                cause = cause.replace(os.fsdecode(password), "***")
        return re.sub(r"[^ -~]", "?", cause)

    def __repr__(self) -> str:
        return "<Deployment>"


def new_connection(options: Options, timeout: float) -> Any:
    """Build an unopened connection. It relies on no redis-py default: releases change them."""
    arguments = dict(options)
    cluster_name = arguments.pop("cluster_name", None)
    kind: Any = TLSConnection if arguments.pop("ssl", False) else TCPConnection
    if "path" in arguments:
        kind = UnixConnection
    connection = kind(
        **arguments,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 0),
        protocol=2,
    )
    connection.cluster_name = cluster_name
    # No CLIENT SETINFO: twemproxy hangs up on it. The arguments for this differ between releases.
    connection.lib_name = connection.lib_version = connection.driver_info = None
    return connection


def _address(text: str, default_port: int) -> tuple[str, int]:
    found = re.fullmatch(
        r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?::([0-9]{1,5}))?",
        text.strip(),
    )
    if not found or not 0 < int(found[3] or default_port) < 65536:
        raise ValueError(f"the URL has a bad host or port; {_ESCAPE}")
    return found[1] or found[2], int(found[3] or default_port)


def _switch(text: str) -> bool:
    """Read an option that is on or off. redis-py would take a misspelling to be on."""
    if text.lower() in ("1", "t", "true", "y", "yes", "on"):
        return True
    if text.lower() in ("0", "f", "false", "n", "no", "off"):
        return False
    raise ValueError(_BAD_VALUE)


def _query_options(scheme: str, query: Options) -> Options:
    switches = {name: _switch(query[name]) for name in _SWITCHES if query.get(name)}
    if switches.pop("ssl", scheme == "rediss"):
        scheme = "rediss"
    elif scheme == "rediss":
        raise ValueError("the URL starts with rediss://, and its ssl option turns TLS off")
    query.pop("ssl", None)
    if checks := query.get("ssl_cert_reqs"):  # as Heroku's and Celery's manuals spell it, too
        query["ssl_cert_reqs"] = checks.lower().removeprefix("ssl.").removeprefix("cert_")
    usable = IN_QUERY | TLS_OPTIONS if scheme == "rediss" else IN_QUERY
    if not all(name in usable or re.fullmatch(_IGNORED, name) for name in query):
        raise ValueError("the URL has an option that is unknown, or that needs rediss://")
    url = f"{'rediss' if scheme == 'rediss' else 'redis'}://?{urlencode(query)}"
    try:
        given = parse_url(url) | switches  # type: ignore[no-untyped-call]
    except ValueError:
        given = None
    if given is None or given.get("db", 0) < 0:
        raise ValueError(_BAD_VALUE)
    if scheme == "rediss":  # before 6.0, redis-py takes a certificate for any name
        given.setdefault("ssl_check_hostname", given.get("ssl_cert_reqs") != "none")
    return copied_options(given, is_tls=scheme == "rediss")


def _from_url(text: str) -> Deployment:
    text = text.strip()
    if re.search("[\ud800-\udfff]", text):  # as Python reads such bytes in the environment
        raise ValueError("the URL is not UTF-8")
    found = re.match(r"(?i)(rediss?|valkeys?|unix)(?:\+(sentinel|cluster|unix))?://([^/?#]*)", text)
    if not found:
        raise ValueError(f"the URL must start with {_SCHEMES}")
    scheme, kind = found[1].lower().replace("valkey", "redis"), (found[2] or found[1]).lower()
    rest = urlsplit("x://x" + text[found.end() :])
    if "#" in text or "@" in rest.query or ("@" in rest.path and (kind != "unix" or found[3])):
        raise ValueError(f"the URL is malformed; {_ESCAPE}")
    login, _, hosts = found[3].rpartition("@")
    query = dict(parse_qsl(rest.query, keep_blank_values=True))
    sentinel_login = {
        name: query.pop(f"sentinel_{name}")
        for name in ("username", "password")
        if kind == "sentinel" and f"sentinel_{name}" in query
    }
    forced = query.pop("force_master_ip", None) if kind == "sentinel" else None
    options = _query_options(scheme, query)
    for name, value in zip(("username", "password"), login.split(":", 1), strict=False):
        if value:
            options[name] = unquote(value)
    if kind == "unix":
        if hosts or not rest.path:
            raise ValueError("the URL must be like unix:///run/redis.sock")
        return Deployment(options | {"path": unquote(rest.path)})
    path = [unquote(part) for part in rest.path.split("/") if part]
    service = path.pop(0) if kind == "sentinel" and path else ""
    if path:
        if len(path) > 1 or not re.fullmatch("[0-9]{1,9}", path[0]):
            raise ValueError("the URL's path must end in the number of a database")
        options.setdefault("db", int(path[0]))
    addresses = [_address(each, 26379 if service else 6379) for each in hosts.split(",")]
    if kind == "sentinel":
        if not service:
            raise ValueError("name the service, as in redis+sentinel://a:26379,b:26379/mymaster")
        tls = {name: value for name, value in options.items() if name.startswith("ssl")}
        sentinels = [tls | sentinel_login | {"host": h, "port": p} for h, p in addresses]
        remap = FixedHost(forced) if forced else None
        return Deployment(options, tuple(sentinels), service, remap=remap)
    if kind == "cluster":
        if options.get("db"):
            raise ValueError("a cluster has only database 0")
        return Deployment(options, seeds=tuple(addresses))
    if len(addresses) > 1:
        raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
    return Deployment(options | {"host": addresses[0][0], "port": addresses[0][1]})


def _seeds(client: Any) -> tuple[tuple[str, int], ...]:
    """The nodes that a cluster's client was given, and then those that it has found.

    Its manager replaces the first by the second, and an address does not last as a name does. An
    old redis-py keeps what it was given only if that was a URL.
    """
    nodes = client.nodes_manager
    given, url = getattr(client, "startup_nodes", ()), nodes.connection_kwargs
    seeds = [(url["host"], url.get("port", 6379))] if url.get("host") and not given else []
    seeds += [(node.host, node.port) for node in (*given, *nodes.startup_nodes.values())]
    return tuple(dict.fromkeys((host, int(port)) for host, port in seeds))


def _from_cluster(client: Any) -> Deployment:
    nodes, seeds = client.nodes_manager, _seeds(client)
    for node in (*nodes.nodes_cache.values(), *nodes.startup_nodes.values()):
        # An asyncio node is its own pool.
        pool = getattr(getattr(node, "redis_connection", None), "connection_pool", node)
        if hasattr(pool, "connection_class"):
            options = pool_options(pool, client)
            options = {k: v for k, v in options.items() if k not in ("host", "port")}
            return Deployment(options, seeds=seeds, remap=nodes.address_remap)
    raise ValueError("the cluster's client has no node whose settings can be read; give a URL")


def _from_client(client: Any) -> Deployment:
    """Copy a client's settings. Its connections, timeouts and retries are not used."""
    if getattr(client, "nodes_manager", None):
        return _from_cluster(client)
    pool = getattr(client, "connection_pool", client)
    if not hasattr(pool, "connection_kwargs") or not hasattr(pool, "connection_class"):
        raise ValueError("must be a URL or a redis-py client; for a Sentinel, its master_for(...)")
    if manager := getattr(pool, "sentinel_manager", None):
        sentinels = tuple(pool_options(each.connection_pool) for each in manager.sentinels)
        forced = getattr(manager, "_force_master_ip", None)
        remap = FixedHost(forced) if forced else None
        return Deployment(pool_options(pool), sentinels, pool.service_name, remap=remap)
    return Deployment(pool_options(pool))


def _validate(options: Options) -> None:
    if options.get("ssl") and "path" in options:
        raise ValueError("TLS is not spoken on a Unix socket; use unix:// or rediss://")
    provider: Any = type(options.get("credential_provider"))
    if getattr(provider, "get_credentials", None) is CredentialProvider.get_credentials:
        raise ValueError("the client's credential_provider needs a get_credentials() that is sync")
    try:
        new_connection(options, 1)
        "".encode(options.get("encoding", "utf-8"))
        codecs.lookup_error(options.get("encoding_errors", "strict"))
    except (RedisError, TypeError, ValueError, LookupError):
        raise ValueError("redis-py does not accept this combination of options") from None
    for name in filter(options.get, _FILES):
        if not os.access(options[name], os.R_OK):
            raise ValueError(f"the file in {name} cannot be read")
        options[name] = os.path.abspath(options[name])  # a daemon changes its directory


def parse_deployment(value: object) -> Deployment:
    deployment = _from_url(value) if isinstance(value, str) else _from_client(value)
    for options in (deployment.options, *deployment.sentinels):
        _validate(options)
    return deployment
