import time
from urllib.parse import quote

import pytest
import redis
import redis.asyncio

from pyguard import Rule
from tests.redis.hosts import (
    connect,
    link_of,
    logged,
    make_host,
    only_line,
    served,
    state,
    wait_for_redis,
)
from tests.redis.test_outages import statuses
from tests.support.redis import HOST, RedisServer, cluster, cluster_node, sentinels
from tests.support.waiting import wait_until

__all__ = ["make_host"]

PASSWORD = "s3cr@t/:?%+"
QUOTED = quote(PASSWORD, safe="")
LIBRARIES = pytest.mark.parametrize("library", [redis, redis.asyncio], ids=["sync", "asyncio"])


@pytest.fixture
def works(make_host, caplog):
    return lambda where: served(make_host(where), make_host(where)) == 3 and not logged(caplog)


def locked_server():
    user = f"user app on >{PASSWORD} ~pyguard:* +@scripting +@read +@write +time +select"
    return RedisServer(f"requirepass {PASSWORD}", user, password=PASSWORD)


@pytest.fixture(scope="module")
def locked():
    with locked_server() as server:
        yield server


@pytest.fixture(scope="module")
def locked_sentinels():
    with sentinels(PASSWORD, "other") as group:
        yield group


@pytest.fixture(scope="module")
def locked_cluster():
    with cluster(f"requirepass {PASSWORD}", password=PASSWORD) as group:
        yield group


@pytest.mark.parametrize(
    ("url", "database"),
    [
        ("redis://:{password}@{host}", 0),
        ("redis://app:{password}@{host}/2", 2),
        ("valkey://default:{password}@{host}/?db=3&socket_timeout=9&protocol=3", 3),
        ("redis://{host}?password={password}&decode_responses=true", 0),
        ("unix://:{password}@{path}?db=4", 4),
        ("redis+unix://{path}?username=app&password={password}", 0),
    ],
)
def test_url_of_one_server(works, url, database):
    with locked_server() as server:  # on a shared one, an earlier guard's last poll could land
        host = f"{HOST}:{server.port}"
        assert works(url.format(password=QUOTED, host=host, path=server.socket_path))
        assert list(server.client.info("keyspace")) == [f"db{database}"]


@LIBRARIES
def test_own_client_of_one_server(locked, works, library):
    assert works(library.Redis(host=HOST, port=locked.port, password=PASSWORD, db=1))
    assert works(library.Redis(unix_socket_path=locked.socket_path, password=PASSWORD))
    url = f"redis://app:{QUOTED}@{HOST}:{locked.port}"
    assert works(library.from_url(url, decode_responses=True))
    assert works(library.BlockingConnectionPool.from_url(url))


@pytest.mark.parametrize("login", [":wrong-s3cret@", "app:wrong-s3cret@", "wrong-s3cret@", ""])
def test_wrong_password_is_an_error_that_names_the_cause(locked, make_host, caplog, login):
    assert served(make_host(f"redis://{login}{HOST}:{locked.port}")) == 3
    level, message = only_line(caplog)
    assert (level, "auth" in message.lower()) == ("ERROR", True)
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("password", ["s3cret", b"s3cret", "s3cret" * 50])
def test_password_that_the_server_echoes_is_not_logged(make_host, caplog, password):
    with RedisServer('rename-command AUTH ""') as server:
        assert served(make_host(redis.Redis(*server.address, password=password))) == 3
    assert "unknown command" in only_line(caplog)[1]
    assert "s3cret" not in caplog.text


def test_tls(redis_tls, certificate, works):
    files = {"ssl_ca_certs": str(certificate), "ssl_certfile": str(certificate)}
    query = "&".join(f"{name}={path}" for name, path in files.items())
    assert works(f"rediss://{HOST}:{redis_tls.spare_port}?{query}")
    assert works(f"rediss://{HOST}:{redis_tls.spare_port}?{query}&ssl_cert_reqs=none")
    for library in (redis, redis.asyncio):
        assert works(library.Redis(host=HOST, port=redis_tls.spare_port, ssl=True, **files))


@pytest.mark.parametrize("url", [HOST + ":{0}?", "localhost:{0}?ssl_ca_certs={1}&"])
def test_untrusted_or_misnamed_certificate_is_an_error(
    redis_tls, certificate, make_host, caplog, url
):
    url = f"rediss://{url}ssl_certfile={{1}}".format(redis_tls.spare_port, certificate)
    assert served(make_host(url)) == 3
    level, message = only_line(caplog)
    assert (level, "CERTIFICATE_VERIFY_FAILED" in message) == ("ERROR", True)


def test_sentinel_url_passes_over_a_dead_sentinel(locked_sentinels, works):
    sentinel = locked_sentinels.sentinel
    hosts = f"{HOST}:{sentinel.spare_port},{HOST}:{sentinel.port}"
    assert works(f"redis+sentinel://:{QUOTED}@{hosts}/main/1?sentinel_password=other")


@LIBRARIES
def test_own_sentinel_client(locked_sentinels, works, library):
    addresses = [locked_sentinels.sentinel.address]
    manager = library.Sentinel(addresses, sentinel_kwargs={"password": "other"})
    assert works(manager.master_for("main", password=PASSWORD))


@pytest.mark.parametrize("primary_dies", [False, True])
def test_sentinel_failover_keeps_the_buckets(redis_sentinels, make_host, primary_dies):
    group = redis_sentinels
    hosts = make_host(group.url), make_host(group.url)
    assert served(*hosts, key="spent") == 3
    [key] = group.primary.bucket_keys("three")
    wait_until(lambda: group.replica.client.get(key) == group.primary.client.get(key))
    if primary_dies:
        group.primary.stop()
        assert served(*hosts) == 6
    group.fail_over()
    wait_until(lambda: all(link_of(host).address == group.primary.address for host in hosts))
    wait_for_redis(*hosts)
    assert served(*hosts, make_host(group.url)) == 3
    assert served(make_host(group.url), key="spent") == 0


def test_sentinel_is_watched_on_one_connection_and_may_die(redis_sentinels, make_host):
    sentinel = redis_sentinels.sentinel
    hosts = make_host(redis_sentinels.url), make_host(redis_sentinels.url)
    connect(*hosts)
    wait_until(lambda: [c["cmd"][:8] for c in sentinel.client.client_list()].count("sentinel") == 2)
    sentinel.stop()
    redis_sentinels.primary.command("CLIENT", "KILL", "TYPE", "normal")
    wait_until(lambda: served(*hosts) == 3)


def test_cluster_charges_rules_in_different_slots_together(locked_cluster, make_host, caplog):
    url = locked_cluster.url.replace("//", f"//:{QUOTED}@")
    loose = [Rule(f"loose{i}", rate="10/day") for i in range(8)]
    hosts = [make_host(url, *loose, Rule("tight", rate="3/day")) for _ in range(2)]
    assert statuses(hosts[0], 3) + statuses(hosts[1], 1) == [200, 200, 200, 429]
    assert served(hosts[1]) == 3  # by now, what the refused request took has been given back
    assert statuses(make_host(url, *loose), 8) == [200] * 7 + [429]
    assert all(node.bucket_keys() for node in locked_cluster.nodes)
    assert logged(caplog) == []


@LIBRARIES
def test_own_cluster_client(locked_cluster, works, library):
    port = locked_cluster.nodes[0].port
    assert works(library.RedisCluster(host=HOST, port=port, password=PASSWORD))
    assert works(library.RedisCluster.from_url(f"redis://:{QUOTED}@{HOST}:{port}"))


def test_plain_url_of_a_clusters_node_finds_the_others(locked_cluster, make_host, caplog):
    hosts = [make_host(f"redis://:{QUOTED}@{HOST}:{node.port}") for node in locked_cluster.nodes]
    assert [served(*hosts) for _ in range(20)] == [3] * 20
    assert logged(caplog) == []


def test_resharding_is_no_outage(redis_cluster, make_host, caplog):
    limiter = make_host(redis_cluster.url).limiter("ten", "10/day")
    assert limiter.check("key").remaining == 9
    nodes = redis_cluster.nodes
    [(source, key)] = [(node, key) for node in nodes for key in node.bucket_keys()]
    target = next(node for node in nodes if node is not source)
    redis_cluster.begin_move(key, source, target)
    assert limiter.check("key").remaining == 8
    target.command("SCRIPT", "FLUSH")
    assert limiter.check("key").remaining == 7
    redis_cluster.end_move(key, source, target)
    assert [limiter.check("key").remaining for _ in range(3)] == [6, 5, 4]
    source.client.set_response_callback("INFO", bytes.split)
    errors = set(source.command("INFO", "errorstats"))
    assert {b"errorstat_ASK:count=2", b"errorstat_MOVED:count=1"} <= errors
    assert logged(caplog) == []


def test_one_full_node_is_one_outage(redis_cluster, make_host, caplog):
    guard = make_host(redis_cluster.url)
    connect(guard)
    counter = redis_cluster.owner(guard._parts.attachment.prefix + b"hosts")
    node = next(node for node in redis_cluster.nodes if node is not counter)
    node.command("CONFIG", "SET", "maxmemory", 1)
    wait_until(lambda: served(guard) and state(guard)["in_outage"])
    time.sleep(0.7)  # it tries again meanwhile, and the node that counts hosts is well
    assert state(guard)["in_outage"]
    node.command("CONFIG", "SET", "maxmemory", 0)
    wait_until(lambda: "Redis is back" in caplog.text)
    assert len(logged(caplog)) == 2


def test_cluster_failover(redis_cluster, make_host):
    primary = redis_cluster.nodes[0]
    with cluster_node() as replica:
        redis_cluster.add_replica(replica, primary)
        hosts = make_host(redis_cluster.url), make_host(redis_cluster.url)
        connect(*hosts)
        primary.stop()
        wait_until(lambda: all(state(host)["in_outage"] for host in hosts))
        assert {served(*hosts) for _ in range(60)} == {3, 6}  # only its keys are limited locally
        replica.command("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: all(served(*hosts) == 3 for _ in range(30)))
        assert replica.bucket_keys()
