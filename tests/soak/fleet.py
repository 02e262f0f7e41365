"""The servers: Redis, ZooKeeper, the engine, and three hosts with a kind of worker each."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from tests.soak import rules
from tests.soak.record import TIMEOUT, Usage
from tests.soak.schedule import HOSTS
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer
from tests.support.servers import Server, read_answer, serve
from tests.support.zookeeper import ZooKeeperServer

_WORKERS = [
    ("gunicorn-preload", 5, []),
    ("gunicorn-gthread", 2, ["--threads=4"]),
    ("gunicorn-gevent", 2, []),
]
_SPARE_FROZEN_WORKERS = f"--timeout={2 * TIMEOUT}"


@dataclass
class Host:
    """It reaches each server through a proxy of its own, so it can be cut off by itself."""

    name: str
    server: Server
    size: int
    to_redis: Proxy
    to_zookeeper: Proxy
    retired: set = field(default_factory=set)  # workers that have been killed or told to end

    def workers(self):
        return sorted(psutil.Process(self.server.process.pid).children(), key=lambda its: its.pid)

    def stats(self):
        return json.loads(self.server.get("/stats").body)

    def usage(self):
        readings = []
        for process in psutil.Process(self.server.process.pid), *self.workers():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                own = (memory.rss - memory.shared) // 1024
                readings.append((own, process.num_threads(), process.num_fds()))
        return Usage(*map(sum, zip(*readings, strict=True)))


@dataclass
class Fleet:
    redis: RedisServer
    zookeeper: ZooKeeperServer
    engine: Server
    hosts: dict[str, Host]
    release: int = 0  # of the rules that were last pushed

    def tell_engine(self, mode):
        assert read_answer(self.engine.send(f"/mode/{mode}", method="PUT")).status == 200

    def push_rules(self, host, release):
        self.release = release
        state_dir = self.hosts[host].server.directory / "state"
        push = ["rules", "push", "-", "--stopped", "--state-dir", state_dir]
        done = subprocess.run(
            [sys.executable, "-m", "pyguard.cli", *push],
            input=rules.text_of(release),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        # While ZooKeeper is away it fails, and the host sends them later.
        assert done.returncode == 0 or "ZooKeeper" in done.stderr, done.stderr


@contextmanager
def start_fleet(directory, redis_timeout):
    with ExitStack() as stack:
        enter = stack.enter_context

        def start(name, kind, module, options, **settings):
            (directory / name).mkdir()
            app, options = f"examples.scan_service.{module}:app", [*options, _SPARE_FROZEN_WORKERS]
            return enter(serve(kind, app, directory / name, options=options, **settings))

        redis, zookeeper = enter(RedisServer()), enter(ZooKeeperServer())
        engine = start("engine", "gunicorn-gthread", "engine", ["--threads=64"], workers=1)
        hosts = {}
        for name, (kind, size, options) in zip(HOSTS, _WORKERS, strict=True):
            to_redis, to_zookeeper = enter(Proxy(redis.address)), enter(Proxy(zookeeper.address))
            env = {
                "ENGINE": "{}:{}".format(*engine.address),
                "REDIS_URL": "redis://{}:{}".format(*to_redis.address),
                "REDIS_TIMEOUT": redis_timeout,
                "ZOOKEEPER": "{}:{}".format(*to_zookeeper.address),
            }
            server = start(name, kind, "app", options, workers=size, env=env)
            hosts[name] = Host(name, server, size, to_redis, to_zookeeper)
        yield Fleet(redis, zookeeper, engine, hosts)
