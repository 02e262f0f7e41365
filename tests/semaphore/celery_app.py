"""A Celery app whose parent process makes the guard. Its tasks note in Redis that they run."""

import os

import redis
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from pyguard import Guard
from pyguard._redis import semaphores

URL = os.environ["TEST_REDIS"]
semaphores.LIFE_SECONDS = 5.0

app = Celery(broker=f"{URL}/1")
notes = redis.Redis.from_url(f"{URL}/2")
engine = Guard("test", redis=URL, redis_timeout=30, max_keys=1000).semaphore("engine", 2)


@app.task(name="scan")
def scan(number):
    """It runs until the test lets it end."""
    try:
        notes.hset("pids", number, os.getpid())
        with engine.slot(wait="1h"):
            try:
                _, together = (
                    notes.pipeline().hset("running", number, os.getpid()).hlen("running").execute()
                )
                notes.sadd("together", together)
                while not notes.blpop([f"end:{number}"], 1):
                    pass
            finally:
                notes.hdel("running", number)
    except SoftTimeLimitExceeded:
        notes.sadd("timed out", number)
