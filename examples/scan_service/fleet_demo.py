"""Runs the scan service as three hosts, with Redis and ZooKeeper: ``make demo-fleet``."""

import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tests.support.redis import RedisServer
from tests.support.zookeeper import ZooKeeperServer

from .demo import KNOWN_HASH, await_jobs, say, submit_job, tally
from .servers import Reply, Server, gunicorn

HOSTS = "abc"
PATIENCE_SECONDS = 60


def scan(host: Server, device: str = "") -> Reply:
    """From a new device, unless one is named."""
    return host.ask("GET", f"/scan/realtime?sha256={KNOWN_HASH}", device=device or uuid.uuid4().hex)


def stats(host: Server) -> dict[str, Any]:
    return host.ask("GET", "/stats").body


def breaker(host: Server) -> dict[str, Any]:
    return stats(host)["breakers"]["engine"]


class Demo:
    def __init__(
        self,
        hosts: dict[str, Server],
        engine: Server,
        redis: RedisServer,
        zookeeper: ZooKeeperServer,
    ) -> None:
        self.hosts = hosts
        self.engine = engine
        self.redis = redis
        self.zookeeper = zookeeper

    def wait_until(self, what: str, holds: Callable[[Server], object], names: str = HOSTS) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while [name for name in names if not holds(self.hosts[name])]:
            if time.monotonic() > deadline:
                sys.exit(f"Gave up waiting until {what}.")
            time.sleep(0.02)

    def tell_engine(self, mode: str) -> None:
        self.engine.ask("PUT", f"/mode/{mode}")
        say(f"  The engine is told to {mode}.")

    def take_turns(self, rounds: int, device: str = "") -> list[Reply]:
        replies = [scan(host, device) for _ in range(rounds) for host in self.hosts.values()]
        for place, name in enumerate(self.hosts):
            say(f"  host {name}: {tally(replies[place :: len(self.hosts)])}")
        return replies

    def spreading_breaker(self) -> None:
        say("\n1. The engine fails, and the hosts find out in turn (min_calls is 5)")
        self.tell_engine("fail")
        for votes, (name, host) in enumerate(self.hosts.items()):
            self.wait_until("votes arrive", lambda h, n=votes: breaker(h)["votes"] >= n, name)
            failed = 0
            while scan(host).status == 502:
                failed += 1
            say(f"  host {name} sees {votes} of 3 hosts vote, and refuses after {failed} failures")
        self.tell_engine("work")
        self.wait_until(
            "breakers close", lambda host: scan(host) and breaker(host)["state"] == "closed"
        )
        self.wait_until("votes go", lambda host: not breaker(host)["votes"])
        say("  Every host's breaker is closed again.")

    def shared_limit(self) -> None:
        say("\n2. One device sends 20 scans to each host. Its burst of 20 is for the whole fleet")
        say(f"  in all: {tally(self.take_turns(20, 'roaming'))}")

    def shared_jobs(self) -> None:
        say(
            "\n3. A customer with 3 jobs a month sends two to each host. The fleet runs two at once"
        )
        jobs = [submit_job(host, "ann-key") for host in [*self.hosts.values()] * 2]
        left = [
            host.ask("GET", "/usage", key="ann-key").body["left"] for host in self.hosts.values()
        ]
        say(f"  in all: {tally(jobs)}; left, as each host has it: {left}")
        await_jobs(self.hosts["a"], self.engine, jobs)

    def outage(self) -> None:
        say("\n4. Redis and ZooKeeper are killed. Each host falls back to local limits")
        self.redis.stop()
        self.zookeeper.stop()
        replies = self.take_turns(30)
        slowest = max(reply.seconds for reply in replies)
        say(f"  in all: {tally(replies)}; the slowest took {slowest * 1000:,.0f} ms")
        self.wait_until("hosts notice", lambda host: not stats(host)["zookeeper"]["connected"])
        replies = [scan(self.hosts["a"], "noisy") for _ in range(30)]
        say(f"  a noisy device on host a is still limited: {tally(replies)}")

    def await_fleet(self) -> None:
        whole = {"connected": True, "in_outage": False, "hosts": len(HOSTS)}
        self.wait_until("hosts join", lambda host: stats(host)["zookeeper"] == whole)

    def run(self) -> None:
        self.await_fleet()
        self.spreading_breaker()
        self.shared_limit()
        self.shared_jobs()
        self.outage()
        say("\n5. ZooKeeper is started again")
        self.zookeeper.start()
        self.await_fleet()
        say("  All three hosts have rejoined, with no restart.")


def main() -> None:
    with ExitStack() as stack:
        enter = stack.enter_context
        scratch = enter(tempfile.TemporaryDirectory(prefix="pyguard-demo-"))
        redis, zookeeper = enter(RedisServer()), enter(ZooKeeperServer())
        engine = enter(gunicorn("engine", "--threads=16", scratch=scratch))
        say(f"Redis:     {redis.url}\nZooKeeper: {zookeeper.hosts}")
        say(f"Engine:    http://{engine.address} (pid {engine.pid})")
        settings = {"ENGINE": engine.address, "REDIS_URL": redis.url, "ZOOKEEPER": zookeeper.hosts}
        settings["REDIS_TIMEOUT"] = "5s"  # one machine does the work of six
        hosts = {}
        for name in HOSTS:
            settings["PYGUARD_STATE_DIR"] = f"{scratch}/{name}"  # which makes it another host
            host = enter(gunicorn("app", "--workers=2", "--preload", scratch=scratch, **settings))
            say(f"Host {name}:    http://{host.address} (pid {host.pid}), 2 workers")
            hosts[name] = host
        Demo(hosts, engine, redis, zookeeper).run()


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    main()
