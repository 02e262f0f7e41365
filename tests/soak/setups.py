"""The fleets that are soaked. Each has three hosts, and the faults that can happen to it."""

from typing import NamedTuple

_ANYWHERE = (
    "kill a worker",
    "freeze a worker",
    "reload the server",
    "partition Redis",
    "stall Redis",
    "push rules",
    "fail the engine",
    "hang the engine",
)
_WITH_ZOOKEEPER = (*_ANYWHERE, "restart Redis", "restart ZooKeeper", "partition ZooKeeper")
_WITH_A_REPLICA = (*_ANYWHERE, "fail over Redis", "crash Redis's primary")


class Setup(NamedTuple):
    redis: str  # a key of ``redises.REDISES``
    servers: tuple[str, str, str]
    kinds: tuple[str, ...]  # of fault
    has_zookeeper: bool = False
    upgrades: bool = False  # its hosts start on the last release


_SYNC, _PRELOAD = "gunicorn-sync", "gunicorn-preload"
_GTHREAD, _GEVENT = "gunicorn-gthread", "gunicorn-gevent"

SETUPS = {
    "zookeeper": Setup("single", (_PRELOAD, _GTHREAD, _GEVENT), _WITH_ZOOKEEPER, True),
    "redis": Setup("single", (_SYNC, _GEVENT, "uvicorn"), (*_ANYWHERE, "restart Redis")),
    "sentinel": Setup("sentinel", (_PRELOAD, "uvicorn", _GEVENT), _WITH_A_REPLICA),
    "cluster": Setup("cluster", ("uvicorn", _GTHREAD, _GEVENT), _WITH_A_REPLICA),
    "upgrade": Setup("single", (_SYNC, _GTHREAD, "uvicorn"), _WITH_ZOOKEEPER, True, upgrades=True),
}
