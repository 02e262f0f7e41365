"""What 10,000 blocks add to a request that they do not refuse, and what a change costs."""

import random
import time
from ipaddress import ip_address, ip_network

import pytest
from werkzeug.test import create_environ

from benchmarks.callers import LOOSE
from benchmarks.report import Added, Row, under
from benchmarks.test_middleware import in_rotation, wsgi_app
from pyguard import Rule
from pyguard.middleware import WSGIMiddleware

ROWS = [
    *(
        Row(
            f"10,000 blocks, to a request from one of 4,096 IPv{version} addresses",
            Added(f"IPv{version}, 10000 blocks", f"IPv{version}, 0 blocks"),
            target=under(200),
        )
        for version in (4, 6)
    ),
    Row("Blocking 10,000 ranges in one call", "blocks in a list", unit="ms"),
    Row("Blocking 10,000 ranges in a loop", "blocks in a loop", unit="s"),
    Row("A worker's first request after a change to 10,000 blocks", "blocks loaded", unit="us"),
]


def addresses(version, count, seed):
    chance, start, bits = random.Random(seed), *{4: (0, 32), 6: (1 << 125, 125)}[version]
    return [ip_address(start + chance.getrandbits(bits)) for _ in range(count)]


def ranges(version, count):
    """A quarter of them are inside others."""
    found = addresses(version, count * 3 // 4, seed=1)
    wide = [ip_network((each, {4: 26, 6: 48}[version]), strict=False) for each in found]
    return [*map(str, wide), *map(str, found[: count // 4])]


def environ_of(address):
    return create_environ("/", environ_base={"REMOTE_ADDR": str(address)})


@pytest.mark.parametrize("version", [4, 6])
def test_request(time_in_turns, make_guard, version):
    guards = {n: make_guard(Rule("address", rate=LOOSE), name=f"with {n}") for n in (0, 10_000)}
    guards[10_000].block(ranges(version, 10_000))
    gate = guards[10_000]._parts.gate
    environs = map(environ_of, addresses(version, 4096, seed=2))
    passing = [it for it in environs if not gate.blocks(gate.proxies.request(it, False))]
    calls = {f"IPv{version}, {n} blocks": in_rotation(its, passing) for n, its in guards.items()}
    time_in_turns(calls, batch=4096)
    assert guards[10_000].stats()["blocks"] == {
        "ranges": pytest.approx(10_000, abs=5),
        "refused": 0,
    }


def test_changes(make_guard, figures):
    many = ranges(4, 10_000)
    start = time.perf_counter()
    make_guard(name="list").block(many)
    figures["blocks in a list"] = time.perf_counter() - start

    guard, start = make_guard(), time.perf_counter()
    for each in many:
        guard.block(each)
    figures["blocks in a loop"] = time.perf_counter() - start

    app, times = WSGIMiddleware(wsgi_app, make_guard()), []
    for each in many[:21]:
        guard.block(each, "1h")
        environ, start = environ_of("203.0.113.7"), time.perf_counter()
        b"".join(app(environ, lambda status, headers: None))
        times.append(time.perf_counter() - start)
    figures["blocks loaded"] = sorted(times)[10]
