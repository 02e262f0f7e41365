"""The Celery recipe as a worker's app. It notes its calls and retries in Redis."""

import os

import redis
from celery.signals import task_retry

from tests.project.recipes import load

notes = redis.Redis.from_url(f"{os.environ['PYGUARD_REDIS']}/2")


def call_partner(order):
    """It runs until the test lets it end."""
    notes.rpush("together", notes.incr("running"))
    while not notes.blpop(["end"], 1):
        pass
    notes.decr("running")
    notes.rpush("called", order)


@task_retry.connect
def note_retry(request, reason, **_):
    notes.hset("retried", request.args[0], reason.when)


app = load("celery", yours={"call_partner": call_partner}, redis_timeout=30).app
