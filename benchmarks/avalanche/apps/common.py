"""What the services share: their settings, their handlers and their guard."""

import asyncio
import json
import mmap
import os
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from pyguard import Guard, Overload, Rule

WORKERS = 4
HANDLER = 0.05
MAX_WAIT = 0.25
FULL_SCAN = 0.25
DIALS = struct.Struct("dd")  # the seconds that the handler and the engine take; set from outside

_URGENT = Rule("urgent", path="/urgent", priority="high")
RULES = {
    "none": [],
    "auto": [Rule("pool", concurrency="auto")],
    "urgent-auto": [_URGENT, Rule("pool", concurrency="auto")],
    "urgent-3": [_URGENT, Rule("pool", concurrency=WORKERS - 1)],
    "urgent-12": [_URGENT, Rule("pool", concurrency=3 * WORKERS)],
    "limited": [Rule("device", rate="2/second")],
    "lanes": [
        Rule("realtime", path="/work", priority="high"),
        Rule("full", path="/full", concurrency=1, priority="low"),
    ],
    "adaptive": [Rule("cpu", path="/burn", rate="60/second", burst=6, key="global", adaptive=True)],
}

database = threading.Semaphore(WORKERS)
_threads = ThreadPoolExecutor(WORKERS)


@cache
def setting(name: str) -> Any:
    return json.loads(os.environ["AVALANCHE"])[name]


@cache
def _dials() -> mmap.mmap:
    with open(setting("dials"), "r+b") as file:
        return mmap.mmap(file.fileno(), DIALS.size)


def _spend(query: str, sleep: Any) -> str:
    began = time.monotonic()
    sleep(float(query or DIALS.unpack(_dials())[0]))
    return str(began)


def work(query: str) -> str:
    """The WSGI handler. It takes the seconds in the query, if any, and answers when it began."""
    if setting("handler") == "pool":
        with database:
            return _spend(query, time.sleep)
    if setting("handler") == "loop":
        return _spend(query, sys.modules["gevent.monkey"].get_original("time", "sleep"))
    return _spend(query, time.sleep)


async def work_async(query: str) -> str:
    """The same for ASGI."""
    if setting("handler") == "pool":
        return await asyncio.get_running_loop().run_in_executor(_threads, _spend, query, time.sleep)
    return _spend(query, time.sleep)


def burn() -> str:
    until = time.thread_time() + DIALS.unpack(_dials())[0]
    while time.thread_time() < until:
        sum(range(1000))
    return "done"


def full_scan() -> str:
    time.sleep(FULL_SCAN)
    return "done"


def ask_engine() -> str:
    time.sleep(DIALS.unpack(_dials())[1])
    return "done"


def is_guarded(place: str) -> bool:
    """Whether there is a guard, and it stands "first" or "last" among the middleware."""
    return (setting("contender"), setting("place")) == ("pyguard", place)


@cache
def get_guard() -> Guard:
    rules = RULES[setting("rules")]
    options: dict[str, Any] = {"overload": Overload(max_wait=MAX_WAIT), "exempt": ["/ready"]}
    if setting("redis"):
        rules = [*rules, Rule("address", rate="100000/hour")]  # it refuses nobody
        options["redis"] = setting("redis")
    if setting("behind_proxy"):
        options["trusted_proxies"] = ["127.0.0.1", "unix"]
    return Guard(setting("name"), rules, **options)
