"""The key table under floods of keys: its memory, and the cost of a decision once it is full."""

import ctypes
import itertools
import mmap
import os
import tracemalloc
from collections import deque

import psutil
import pytest
import token_bucket

from benchmarks.conftest import BATCH
from benchmarks.report import Row, at_most, under

ROWS = [
    Row("Memory growth over 5 million keys", "growth, short", target=at_most(1), unit="MB"),
    Row("Memory growth over 20,000 keys of 64 KB", "growth, long", target=at_most(1), unit="MB"),
    Row("Table for each of max_keys", "bytes a key", target=at_most(32), unit="B"),
    Row("Memory for each key, against token-bucket", "bytes a key", "token-bucket bytes", unit="B"),
    Row(
        "Memory for 1,000 keys, by default, against token-bucket",
        "file",
        "token-bucket 1,000",
        unit="MB",
    ),
    Row("New key: empty table, against full", "new, empty", "new, full", under(5)),
    Row("Known key: empty table, against full", "known, empty", "known, full", under(5)),
]

MAX_KEYS = 500_000  # the default
RATE = "1000/year"  # no bucket refills during the run, so a full table has to evict


def keys(prefix, count):
    return (f"{prefix}-{number}" for number in range(count))


def each(function, arguments):
    deque(map(function, arguments), maxlen=0)


def empty_limiter(guard):
    """Reads each page of the file first: a first touch would pass for growth, or for slowness."""
    (mapping,) = [
        found
        for found in psutil.Process().memory_maps(grouped=False)
        if found.path.endswith(".pyguard")
    ]
    start = int(mapping.addr.partition("-")[0], 16)
    for page in range(start, start + os.path.getsize(mapping.path), mmap.PAGESIZE):
        ctypes.string_at(page, 1)
    return guard.limiter("bench", RATE)


@pytest.mark.parametrize(
    ("name", "length", "count"), [("short", 8, 5_000_000), ("long", 65536, 20_000)]
)
def test_memory_growth(figures, make_guard, name, length, count):
    guard = make_guard()
    limiter = empty_limiter(guard)
    before = psutil.Process().memory_info().rss
    each(limiter.allow, keys("k" * length, count))
    figures[f"growth, {name}"] = psutil.Process().memory_info().rss - before
    assert guard.stats()["limiters"]["bench"]["served"] == count


def test_bytes_a_key(figures, make_guard, state_dir):
    def file_size(name, max_keys):
        make_guard(name=name, max_keys=max_keys)
        (file,) = state_dir.glob(f"{name}.*")
        return file.stat().st_blocks * 512

    figures["file"] = file_size("default", MAX_KEYS)
    figures["bytes a key"] = (figures["file"] - file_size("least", 1)) / (MAX_KEYS - 1)


def test_token_bucket_bytes_a_key(figures):
    limiter = token_bucket.Limiter(1, 1000, token_bucket.MemoryStorage())
    tracemalloc.start()
    each(limiter.consume, keys("k" * 8, 1000))
    figures["token-bucket 1,000"] = tracemalloc.get_traced_memory()[0]
    each(limiter.consume, keys("k" * 8, MAX_KEYS))
    figures["token-bucket bytes"] = tracemalloc.get_traced_memory()[0] / MAX_KEYS
    tracemalloc.stop()


@pytest.mark.parametrize("table", ["empty", "full"])
@pytest.mark.parametrize("kind", ["new", "known"])
def test_decision(benchmark, record_batches, make_guard, kind, table):
    guard = make_guard()
    limiter = empty_limiter(guard)
    if table == "full":
        each(limiter.allow, keys("flood", 4 * MAX_KEYS))
    rounds = itertools.count()

    def next_batch():
        batch = list(keys(f"{next(rounds):03}" if kind == "new" else "old", BATCH))
        return (limiter.allow, batch), {}

    benchmark.pedantic(each, setup=next_batch, rounds=30, warmup_rounds=2)
    record_batches(f"{kind}, {table}")
    assert (guard.stats()["keys"]["evictions"] > 0) == (table == "full")
