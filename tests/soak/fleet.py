"""The servers: Redis, ZooKeeper, the engine, and three hosts with a kind of worker each."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from tests.soak import rules
from tests.soak.record import TIMEOUT, Usage
from tests.soak.redises import REDISES
from tests.soak.schedule import HOSTS
from tests.soak.service import RELEASE_LINK
from tests.soak.setups import Setup
from tests.support.proxy import Proxy
from tests.support.released import RELEASED
from tests.support.servers import Server, read_answer, serve
from tests.support.waiting import wait_until
from tests.support.zookeeper import ZooKeeperServer

_SPARE_FROZEN_WORKERS = f"--timeout={2 * TIMEOUT}"
_SERVERS = {  # the app, the number of workers, and options
    "gunicorn-sync": ("wsgi", 5, [_SPARE_FROZEN_WORKERS]),
    "gunicorn-preload": ("wsgi", 5, [_SPARE_FROZEN_WORKERS]),
    "gunicorn-gthread": ("wsgi", 2, [_SPARE_FROZEN_WORKERS, "--threads=4"]),
    "gunicorn-gevent": ("wsgi", 2, [_SPARE_FROZEN_WORKERS]),
    "uvicorn": ("asgi", 2, []),
}


def _is_worker(process):
    with suppress(psutil.NoSuchProcess):
        return "resource_tracker" not in " ".join(process.cmdline())  # uvicorn has one
    return False


def _runs_last_release(process):
    with suppress(psutil.NoSuchProcess):
        return any(each.path.startswith(str(RELEASED.resolve())) for each in process.memory_maps())
    return False


@dataclass
class Host:
    name: str
    server: Server
    size: int
    to_zookeeper: Proxy | None  # its own, so it can be cut off by itself
    retired: set = field(default_factory=set)  # workers that have been killed or told to end

    @property
    def release_link(self):
        return self.server.directory / RELEASE_LINK

    def workers(self):
        children = psutil.Process(self.server.process.pid).children()
        return sorted(filter(_is_worker, children), key=lambda its: its.pid)

    def old_workers(self):
        """Those that have loaded the core of the last release."""
        return [worker for worker in self.workers() if _runs_last_release(worker)]

    def is_serving(self):
        with suppress(ConnectionError):
            return self.server.get("/healthz").status == 200
        return False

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
    setup: Setup
    redis: object  # one of REDISES
    zookeeper: ZooKeeperServer | None
    engine: Server
    hosts: dict[str, Host]
    release: int = 0  # of the rules that were last pushed
    has_bans: bool = False  # in its rules, once no worker is too old to read them

    @property
    def is_upgraded(self):
        return not any(host.release_link.is_symlink() for host in self.hosts.values())

    def proxies(self, to, hosts):
        if to == "Redis":
            return self.redis.proxies(hosts)
        return [self.hosts[name].to_zookeeper for name in hosts if self.zookeeper]

    def tell_engine(self, mode):
        assert read_answer(self.engine.send(f"/mode/{mode}", method="PUT")).status == 200

    def push_rules(self, host, release):
        self.release = release
        state_dir = self.hosts[host].server.directory / "state"
        push = ["rules", "push", "-", "--stopped", "--state-dir", state_dir]
        done = subprocess.run(
            [sys.executable, "-m", "pyguard.cli", *push],
            input=rules.text_of(release, has_bans=self.has_bans),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        # While the store is away it fails, and the host sends them later.
        store = "ZooKeeper" if self.zookeeper else "Redis"
        assert done.returncode == 0 or store in done.stderr, done.stderr


@contextmanager
def start_fleet(setup, directory, redis_timeout):
    with ExitStack() as stack:
        enter = stack.enter_context

        def start(name, kind, app, **settings):
            (directory / name).mkdir(parents=True)
            if setup.upgrades:
                assert (RELEASED / "pyguard").is_dir(), "the release is not built: run `make soak`"
                (directory / name / RELEASE_LINK).symlink_to(RELEASED)
            return enter(serve(kind, f"{app}:app", directory / name, **settings))

        redis = REDISES[setup.redis](enter)
        zookeeper = enter(ZooKeeperServer()) if setup.has_zookeeper else None
        how = {"workers": 1, "options": ["--threads=64", _SPARE_FROZEN_WORKERS]}
        engine = start("engine", "gunicorn-gthread", "examples.scan_service.engine", **how)
        hosts = {}
        for name, kind in zip(HOSTS, setup.servers, strict=True):
            to_zookeeper = enter(Proxy(zookeeper.address)) if zookeeper else None
            env = {
                "ENGINE": "{}:{}".format(*engine.address),
                "REDIS_URL": redis.url(name),
                "REDIS_TIMEOUT": redis_timeout,
                "ZOOKEEPER": "{}:{}".format(*to_zookeeper.address) if zookeeper else "",
            }
            app, size, options = _SERVERS[kind]
            how = {"workers": size, "options": options, "env": env, "ready": None}
            server = start(name, kind, f"tests.soak.service.{app}", **how)
            hosts[name] = Host(name, server, size, to_zookeeper)
        for host in hosts.values():
            wait_until(host.is_serving, TIMEOUT)
            assert bool(host.old_workers()) == setup.upgrades
        yield Fleet(setup, redis, zookeeper, engine, hosts)
