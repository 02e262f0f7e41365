import inspect
import pickle
import re
import socket
import sys
import traceback

import pytest
import redis
import redis.asyncio
from hypothesis import given
from hypothesis import strategies as st

from pyguard import ConfigError, Guard
from pyguard._redis.settings import new_connection, parse_deployment
from pyguard.cli.servers import deployment_of
from tests.redis.hosts import link_threads, make_host, served
from tests.support.redis import HOST, RedisServer, one_node_cluster
from tests.support.waiting import wait_until

__all__ = ["make_host"]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("", "must start with"),
        (":s3cret@cache:6379", "must start with"),
        ("http://:s3cret@cache", "must start with"),
        ("redis://:s3cret", "bad host or port"),
        ("redis://app:s3cret", "bad host or port"),
        ("redis://:s3cret@", "bad host or port"),
        ("redis://:s3cret@cache:0", "bad host or port"),
        ("redis://:s3cret@cache:65536", "bad host or port"),
        ("redis://:s3cret@[::1", "bad host or port"),
        ("redis://:s3cret@a..b", "bad host or port"),
        ("redis://:12/s3cret@cache", "percent-encode"),
        ("redis://:12?s3cret@cache", "percent-encode"),
        ("redis://:12#s3cret@cache", "percent-encode"),
        ("redis://cache/s3cret", "number of a database"),
        ("redis://cache?db=s3cret", "bad value"),
        ("redis://cache?db=-1", "bad value"),
        pytest.param("redis://:s3cret\udcff@cache", "not UTF-8", id="login not in UTF-8"),
        pytest.param("redis://cache?password=s3cret\udcff", "not UTF-8", id="query not in UTF-8"),
        pytest.param(f"redis://cache?{'retry_full_coverage' * 50_000}!", "unknown", id="long"),
        ("redis://cache?pasword=s3cret", "unknown"),
        ("redis://cache?password=x&s3cret", "unknown"),
        ("redis://cache?credential_provider=s3cret", "unknown"),
        ("redis://cache?path=s3cret", "unknown"),
        ("redis://:s3cret@cache?ssl_cert_reqs=none", "needs rediss://"),
        ("rediss://cache?ssl_cert_reqs=s3cret", "does not accept"),
        ("rediss://:s3cret@cache?ssl_ca_certs=/no/such/file", "ssl_ca_certs"),
        ("rediss+unix:///run/redis.sock?password=s3cret", "not spoken on a Unix socket"),
        ("rediss://:s3cret@cache?ssl=false", "turns TLS off"),
        ("rediss://cache?ssl_check_hostname=s3cret", "bad value"),
        ("redis://cache?encoding=s3cret", "does not accept"),
        ("redis://cache?encoding_errors=s3cret", "does not accept"),
        ("redis://:s3cret@cache?force_master_ip=a", "unknown"),
        ("redis://:s3cret@a,b", "several hosts"),
        ("redis+sentinel://:s3cret@a,b", "name the service"),
        ("redis+cluster://:s3cret@a/1", "only database 0"),
        ("unix://:s3cret@cache/socket", "percent-encode|must be like"),
        (b"redis://:s3cret@cache", "must be a URL"),
        ({"password": "s3cret"}, "must be a URL"),
        (redis.Sentinel([], password="s3cret"), "master_for"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_value_is_a_config_error_without_the_password(value, reason):
    with pytest.raises(ConfigError, match=f'guard "test": redis: .*({reason})') as caught:
        Guard("test", redis=value)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


SCHEMES = ["redis", "rediss", "unix", "redis+sentinel", "rediss+cluster"]
URL_PIECES = [*"/:@,?&=#%[]. ²\udcff", "cache", "::1", "0", "%ff", "db=", "ssl=", "password="]


@given(st.sampled_from(SCHEMES), st.lists(st.sampled_from([*URL_PIECES, "s3cret"]), max_size=8))
def test_any_url_is_read_or_rejected_without_being_quoted(scheme, pieces):
    try:
        said = repr(parse_deployment(f"{scheme}://{''.join(pieces)}"))
    except ValueError as error:
        said = repr(error)
    assert "s3cret" not in said


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("redis://cache", {"host": "cache", "port": 6379}),
        (" REDIS://[::1]:7/3\n", {"host": "::1", "port": 7, "db": 3}),
        ("redis://:a@b:c@cache/", {"host": "cache", "port": 6379, "password": "a@b:c"}),
        ("unix:///run/a%20b.sock?db=2", {"path": "/run/a b.sock", "db": 2}),
    ],
)
def test_url_is_read(url, options):
    assert parse_deployment(url).options == options


def test_new_guard_connects_to_nothing_and_shows_no_password(redis_proxy, make_guard):
    before = link_threads()
    guard = make_guard(redis=redis_proxy.url.replace("//", "//:s3cret@"))
    assert "s3cret" not in repr((guard, guard._parts.settings, guard.stats()))
    assert link_threads() <= before
    assert redis_proxy.connections == 0


@pytest.mark.parametrize(
    "query",
    [
        "encoding=utf-8&encoding_errors=strict&decode_responses=True",
        "lib_name=app&lib_version=1&single_connection_client=true&family=0&ssl=false",
        "retry_on_timeout=true&socket_keepalive=true&health_check_interval=30&protocol=3",
        "read_from_replicas=true&require_full_coverage=false&cluster_error_retry_attempts=3",
    ],
)
def test_options_that_only_tune_a_client_are_accepted(query):
    assert parse_deployment(f"redis://cache?{query}").options == {"host": "cache", "port": 6379}


@pytest.mark.parametrize("form", ["url", "client"])
def test_password_is_sent_in_the_given_encoding(make_host, form):
    with RedisServer('requirepass "caf\\xe9"', password=b"caf\xe9") as server:
        where = server.url.replace("//", "//:caf%C3%A9@") + "?encoding=latin-1"
        where = where if form == "url" else redis.from_url(where)
        assert served(make_host(where), make_host(where)) == 3


def test_credential_provider_that_is_only_async_is_refused():
    class Tokens(redis.CredentialProvider):
        async def get_credentials_async(self):
            return "app", "s3cret"

    with pytest.raises(ConfigError, match="get_credentials"):
        Guard("test", redis=redis.asyncio.Redis(credential_provider=Tokens()))


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("", []),
        ("/0?protocol=3", []),
        ("/2?username=app&password=pw", [b"AUTH", b"app", b"pw", b"SELECT", b"2"]),
        ("?client_name=shop", [b"CLIENT", b"SETNAME", b"shop"]),
    ],
)
def test_connection_sends_only_what_its_settings_need(redis_server, rest, words):
    redis_server.command("ACL", "SETUSER", "app", "on", ">pw", "+@all")
    proxy = redis_server.proxy
    connection = new_connection(parse_deployment(proxy.url + rest).options, 20)
    connection.connect()
    connection.disconnect()
    wait_until(lambda: proxy.connections and not proxy.open_connections)
    assert re.findall(rb"\$\d+\r\n(.*?)\r\n", b"".join(proxy.requests)) == words


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's name for the option")
def test_silent_connection_is_probed_after_30_seconds(redis_server):
    connection = new_connection(parse_deployment(redis_server.url).options, 20)
    connection.connect()
    assert connection._sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert connection._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30
    connection.disconnect()


@pytest.mark.parametrize("form", ["url", "sync", "asyncio"])
def test_force_master_ip_replaces_the_address_that_sentinels_give(make_host, form):
    with RedisServer() as primary:
        # The primary does not listen on this address of loopback.
        monitor = f"sentinel monitor main 127.0.0.2 {primary.port} 1"
        with RedisServer(monitor, sentinel=True) as sentinel:
            where = f"redis+sentinel://{HOST}:{sentinel.port}/main?force_master_ip={HOST}"
            if form != "url":
                kind = (redis if form == "sync" else redis.asyncio).Sentinel
                if "force_master_ip" not in inspect.signature(kind).parameters:
                    pytest.skip("this redis-py has no force_master_ip")
                where = kind([sentinel.address], force_master_ip=HOST).master_for("main")
            first = make_host(where)
            assert served(first, make_host(where)) == 3
            assert pickle.loads(pickle.dumps(first)) is first
            for_command = deployment_of(first._parts.manifest.read(), None)
            assert for_command.remap(("127.0.0.2", 1)) == (HOST, 1)


@pytest.fixture(scope="module")
def node():
    with one_node_cluster() as node:
        yield node


@pytest.mark.parametrize("form", ["url", "keywords", "asyncio"])
def test_cluster_client_keeps_its_host_name(node, cache_name, form):
    if form == "url":
        client = redis.RedisCluster.from_url(f"redis://{cache_name}:{node.port}")
    else:
        library = redis if form == "keywords" else redis.asyncio
        client = library.RedisCluster(host=cache_name, port=node.port)
    if form == "keywords" and not hasattr(client, "startup_nodes"):
        pytest.skip("this redis-py forgets the name")
    assert parse_deployment(client).seeds[0] == (cache_name, node.port)
