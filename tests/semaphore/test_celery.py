"""Real Celery workers, with prefork pools, on hosts that have only Redis in common."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import redis
from billiard.pool import SIG_SOFT_TIMEOUT
from celery import Celery

from tests.semaphore.holding import await_redis
from tests.support.servers import ROOT, TIMEOUT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.servers


@pytest.fixture
def hosts(redis_server, tmp_path):
    """Each takes its tasks from the queue of its name."""
    started = {}
    try:
        for name in "abc":
            command = [sys.executable, "-m", "celery", "-A", "tests.semaphore.celery_app", "worker"]
            command += ["--pool=prefork", "--concurrency=2", f"--queues={name}", f"-n{name}"]
            command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
            own = {"TEST_REDIS": redis_server.url, "PYGUARD_STATE_DIR": str(tmp_path / name)}
            started[name] = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | own, start_new_session=True
            )
        yield started
    finally:
        for host in started.values():
            kill(host)


def kill(host):
    if host.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(host.pid, signal.SIGKILL)
        host.wait()


def test_hosts_never_pass_the_limit_and_lose_no_slot(redis_server, hosts):
    notes = redis.Redis(*redis_server.address, db=2)

    def send(number, host):
        app.send_task("scan", [number], queue=host)

    def end_soft_time_limit(number):
        """As the pool does. A timer might run out before the task has begun."""
        os.kill(int(notes.hget("pids", number)), SIG_SOFT_TIMEOUT)
        wait_until(lambda: notes.sismember("timed out", number), TIMEOUT)

    def running(*numbers):
        def pids():
            found = {int(number): int(pid) for number, pid in notes.hgetall("running").items()}
            return found if sorted(found) == sorted(numbers) else None

        return wait_until(pids, TIMEOUT)

    with notes, Celery(broker=f"{redis_server.url}/1", set_as_current=False) as app:
        send(1, "a")
        send(2, "b")
        pids = running(1, 2)
        for waiters, host in enumerate("cab", 1):
            send(2 + waiters, host)
            await_redis(redis_server, 2, waiters)

        notes.rpush("end:2", "")
        running(1, 3)

        notes.hdel("running", 1)
        os.kill(pids[1], signal.SIGKILL)
        running(3, 4)

        notes.hdel("running", 3)
        kill(hosts["c"])
        running(4, 5)

        send(6, "b")
        await_redis(redis_server, 2, 1)
        end_soft_time_limit(6)
        notes.rpush("end:4", "")
        await_redis(redis_server, 1)
        send(7, "a")
        running(5, 7)
        end_soft_time_limit(7)
        notes.rpush("end:5", "")
        await_redis(redis_server, 0)
        assert max(map(int, notes.smembers("together"))) == 2
