"""The fleet's Redis, behind proxies: one server, a primary under a sentinel, or a cluster."""

from contextlib import suppress

from redis import ResponseError

from tests.soak.record import TIMEOUT
from tests.soak.schedule import HOSTS
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer, cluster, cluster_node, sentinels
from tests.support.waiting import wait_until


def _wait_until_in_sync(replica):
    wait_until(lambda: replica.client.info().get("master_link_status") == "up", TIMEOUT)


class Single:
    """Each host has a proxy of its own, so it can be cut off by itself."""

    def __init__(self, enter):
        self.primary = enter(RedisServer())
        self.primaries = [self.primary]
        self._proxies = {name: enter(Proxy(self.primary.address)) for name in HOSTS}

    def url(self, host):
        return "redis://{}:{}".format(*self._proxies[host].address)

    def proxies(self, hosts):
        return [self._proxies[name] for name in hosts]


class Sentinel:
    def __init__(self, enter):
        self._group = enter(sentinels(proxied=True))
        for server in self._group.primary, self._group.replica:
            server.command("CONFIG", "REWRITE")  # so that it names its proxy after a crash too

    @property
    def primary(self):
        return self._group.primary

    @property
    def primaries(self):
        return [self.primary]

    def url(self, _):
        return self._group.url

    def proxies(self, _):
        return [self.primary.proxy, self._group.replica.proxy]

    def fail_over(self):
        self._group.fail_over()

    def demote(self, old):
        """Until now it has taken writes. The sentinel would take 10 s or more to do this."""
        old.command("REPLICAOF", *self.primary.proxy.address)
        _wait_until_in_sync(old)


class Cluster:
    """Three primaries, of which the first has a replica."""

    def __init__(self, enter):
        self._group = enter(cluster(size=len(HOSTS), proxied=True))
        self.primaries, self._replica = [*self._group.nodes], enter(cluster_node())
        self._replica.command("CONFIG", "SET", "cluster-announce-port", self._replica.proxy.port)
        self._group.add_replica(self._replica, self.primary)
        for node in self._group.nodes:
            node.command("CONFIG", "REWRITE")  # so that it names its proxy after a crash too

    @property
    def primary(self):
        return self.primaries[0]

    def url(self, _):
        return self._group.url

    def proxies(self, hosts):
        """Hosts learn the same addresses from the cluster, so each letter stands for a primary."""
        return [self.primaries[HOSTS.index(name)].proxy for name in hosts]

    def fail_over(self):
        is_alive = self.primary.process.poll() is None
        with suppress(ResponseError):  # the cluster has done it already
            self._replica.command("CLUSTER", "FAILOVER", *([] if is_alive else ["TAKEOVER"]))
        wait_until(lambda: self._replica.client.info()["role"] == "master", TIMEOUT)
        self.primaries[0], self._replica = self._replica, self.primary

    def demote(self, old):
        _wait_until_in_sync(old)
        self._group.wait_until_whole()


REDISES = {"single": Single, "sentinel": Sentinel, "cluster": Cluster}
