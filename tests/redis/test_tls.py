"""A client's TLS and login settings are honoured or refused, and never weakened."""

import ssl
import traceback
from functools import partial
from urllib.parse import urlencode

import pytest
import redis
import redis.asyncio

from pyguard import ConfigError, Guard
from pyguard._redis.settings import new_connection
from tests.redis.hosts import logged, make_host, only_line, served
from tests.support.certificates import self_signed
from tests.support.redis import HOST, RedisServer, cluster, one_node_cluster

__all__ = ["make_host"]

LIBRARIES = pytest.mark.parametrize("library", [redis, redis.asyncio], ids=["sync", "asyncio"])


def tls_lines(certificate):
    files = [f"tls-{kind}-file {certificate}" for kind in ("cert", "key", "ca-cert")]
    return ["tls-port {spare_port}", *files]


@pytest.fixture(scope="module")
def server(certificate):
    """``login`` and ``files`` are what a connection to its TLS port needs."""
    with RedisServer(*tls_lines(certificate), "requirepass s3cret", password="s3cret") as server:
        server.login = {"host": HOST, "port": server.spare_port, "password": "s3cret"}
        server.files = {"ssl_ca_certs": str(certificate), "ssl_certfile": str(certificate)}
        yield server


@pytest.fixture
def works(make_host, caplog):
    return lambda where: served(make_host(where), make_host(where)) == 3 and not logged(caplog)


def client(library, kind, **options):
    return library.Redis(connection_pool=library.ConnectionPool(connection_class=kind, **options))


@LIBRARIES
def test_class_that_derives_from_sslconnection_speaks_tls(server, works, library):
    class Secure(library.SSLConnection):
        pass

    assert works(client(library, Secure, **server.login, **server.files))


@LIBRARIES
def test_plain_class_with_ssl_in_its_name_does_not(server, works, library):
    class NoSSL(library.Connection):
        pass

    assert works(client(library, NoSSL, **server.login | {"port": server.port}))


@LIBRARIES
def test_settings_that_a_class_or_a_factory_adds_are_used(server, works, library):
    class Secure(library.SSLConnection):
        def __init__(self, **options):
            super().__init__(**options, **server.files, password="s3cret")

    address = {"host": HOST, "port": server.spare_port}
    assert works(client(library, Secure, **address))
    assert works(client(library, partial(library.SSLConnection, **server.files), **server.login))


@LIBRARIES
def test_own_class_on_a_unix_socket(server, works, library):
    class Local(library.UnixDomainSocketConnection):
        pass

    assert works(client(library, Local, path=server.socket_path, password="s3cret"))


@LIBRARIES
def test_sentinel_and_its_primary_are_reached_with_tls(server, certificate, works, library):
    class Secure(library.sentinel.SentinelManagedSSLConnection):
        pass

    class Watching(library.SSLConnection):
        pass

    lines = [f"sentinel monitor main {HOST} {server.spare_port} 1", *tls_lines(certificate)]
    with RedisServer(*lines, sentinel=True) as sentinel:
        manager = library.Sentinel([])
        manager.sentinels = [
            client(library, Watching, host=HOST, port=sentinel.spare_port, **server.files)
        ]
        options = {"connection_class": Secure, "password": "s3cret", **server.files}
        assert works(manager.master_for("main", **options))


def test_cluster_is_reached_with_tls_and_its_connect_function(server, certificate, works):
    class Secure(redis.SSLConnection):
        pass

    with cluster(*tls_lines(certificate), size=1) as group:
        port, seen = group.nodes[0].spare_port, []
        options = {"address_remap": lambda _: (HOST, port), **server.files}
        own = redis.RedisCluster.from_url(
            f"redis://{HOST}:{port}",
            connection_class=Secure,
            redis_connect_func=seen.append,
            **options,
        )
        seen.clear()
        assert works(own)
        assert seen
        assert works(redis.asyncio.RedisCluster(host=HOST, port=port, ssl=True, **options))


@LIBRARIES
@pytest.mark.parametrize("step", ["_connect", "connect", "on_connect"])
def test_class_that_connects_in_its_own_way_is_refused(library, step):
    kind = type("Tunnel", (library.Connection,), {step: lambda self: None})
    with pytest.raises(ConfigError, match=f"Tunnel connects in its own way, with {step}"):
        Guard("test", redis=client(library, kind, host=HOST, port=1))


def test_class_that_fails_is_refused_without_its_password():
    def broken(**options):
        raise TypeError(options)

    with pytest.raises(ConfigError, match="makes no redis-py connection") as caught:
        Guard("test", redis=client(redis, broken, host=HOST, port=1, password="s3" + "cret"))
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_connect_function_logs_in_or_is_refused(server, works):
    def log_in(connection):
        connection.password = "s3cret"
        connection.on_connect()

    options = {"host": HOST, "port": server.port, "redis_connect_func": log_in}
    assert works(redis.Redis(**options))
    with pytest.raises(ConfigError, match="redis_connect_func"):
        Guard("test", redis=redis.asyncio.Redis(**options))


@pytest.mark.parametrize("form", ["url", "file", "data"])
def test_only_the_given_ca_counts(
    server, certificate, make_host, caplog, tmp_path, monkeypatch, form
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # the system trusts the server's
    other = self_signed(tmp_path, "other", f"IP:{HOST}")
    make = partial(redis.Redis, **server.login, ssl=True, ssl_certfile=str(certificate))
    query = f"ssl_ca_certs={other}&ssl_certfile={certificate}"
    where = {
        "url": f"rediss://:s3cret@{HOST}:{server.spare_port}?{query}",
        "file": make(ssl_ca_certs=other),
        "data": make(ssl_ca_data=(tmp_path / "cert").read_text()),
    }[form]
    served(make_host(where))
    assert "CERTIFICATE_VERIFY_FAILED" in only_line(caplog)[1]


def test_without_a_ca_the_systems_count(server, certificate, works, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert works(redis.Redis(**server.login, ssl=True, ssl_certfile=str(certificate)))


def test_client_that_checks_no_certificate_is_followed(server, certificate, works):
    options = {"ssl_cert_reqs": None, "ssl_certfile": str(certificate)}
    assert works(redis.Redis(**server.login, ssl=True, **options))
    assert works(redis.asyncio.Redis(**server.login, ssl=True, ssl_check_hostname=True, **options))
    assert works(redis.from_url(f"rediss://:s3cret@{HOST}:{server.spare_port}", **options))


@pytest.mark.parametrize("spelling", ["none", "None", "CERT_NONE", "ssl.CERT_NONE"])
def test_url_that_checks_no_certificate_is_followed(server, certificate, works, spelling):
    query = f"ssl_cert_reqs={spelling}&ssl_certfile={certificate}"
    assert works(f"rediss://:s3cret@{HOST}:{server.spare_port}?{query}")


def test_ssl_option_in_a_url_turns_tls_on(server, works):
    query = urlencode({"ssl": "True", "ssl_validate_ocsp": "false", **server.files})
    assert works(f"redis://:s3cret@{HOST}:{server.spare_port}?{query}")


def test_node_known_by_its_address_may_have_only_the_clusters_name(tmp_path, cache_name, works):
    named = self_signed(tmp_path, "named", f"DNS:{cache_name}")
    files = {"ssl_ca_certs": named, "ssl_certfile": named}
    announced = f"cluster-announce-ip {HOST}", "cluster-announce-port {spare_port}"
    with one_node_cluster(*tls_lines(named), *announced) as node:
        assert works(f"rediss+cluster://{cache_name}:{node.spare_port}?{urlencode(files)}")
        options = {"host": HOST, "port": node.spare_port, "ssl": True, **files}
        connection = new_connection(options | {"cluster_name": "other.test"}, 20)
        connection.check_hostname = True
        with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            connection.connect()


@pytest.mark.parametrize(
    ("setting", "value", "complaint"),
    [
        ("ssl_min_version", ssl.TLSVersion.TLSv1_3, "PROTOCOL_VERSION"),
        ("ssl_ciphers", "AES128-SHA", "HANDSHAKE_FAILURE"),
        ("ssl_include_verify_flags", [ssl.VERIFY_CRL_CHECK_LEAF], "CRL"),
    ],
)
def test_stricter_settings_hold_beside_a_ca(certificate, server, setting, value, complaint):
    with RedisServer(*tls_lines(certificate), "tls-protocols TLSv1.2") as old:
        options = {"host": HOST, "port": old.spare_port, "ssl": True, **server.files}
        connection = new_connection(options, 20)
        setattr(connection, setting, value)  # the oldest redis-py has no argument for it
        with pytest.raises(redis.ConnectionError, match=complaint):
            connection.connect()
