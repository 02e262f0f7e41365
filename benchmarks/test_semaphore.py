"""Taking and releasing one slot: on the host, and through one Redis on loopback."""

import multiprocessing

from benchmarks.report import Row

ROWS = [
    Row("A host's slot, against multiprocessing's Semaphore", "slot", "multiprocessing slot"),
    Row("A fleet's slot, against redis-py's Lock", "fleet slot", "redis-py lock", unit="us"),
]


def test_pyguard_host(time_statement, make_guard):
    guard = make_guard()
    time_statement("slot", "with engine.slot('key'): pass", engine=guard.semaphore("bench", 6, 2))
    assert guard.stats()["semaphores"]["bench"]["in_use"] == 0


def test_multiprocessing(time_statement):
    time_statement("multiprocessing slot", "with peer: pass", peer=multiprocessing.Semaphore(6))


def test_pyguard_fleet(time_statement, make_guard, redis_server):
    """An outage would flatter it, so a slow answer is waited for."""
    guard = make_guard(redis=redis_server.url, redis_timeout=10)
    engine = guard.semaphore("bench", 6, 2)
    time_statement("fleet slot", "with engine.slot('key'): pass", engine=engine)
    assert guard.stats()["redis"]["outages"] == guard.stats()["redis"]["timeouts"] == 0


def test_redis_py_lock(time_statement, redis_server):
    lock = redis_server.client.lock("bench", timeout=10)
    time_statement("redis-py lock", "with lock: pass", lock=lock)
