"""Redis's login reaches the command from running workers, and is in no file."""

import json
import os
import re
import zlib
from contextlib import suppress

import pytest
import redis

from pyguard import Rule
from tests.support.redis import RedisServer
from tests.support.released import ReleasedWorker
from tests.support.servers import serve

ONCE = Rule("once", rate="1/day")


def contents(directory):
    """The bytes of its files, and whatever can be decompressed from any place in them."""
    found = []
    for path in directory.iterdir():
        found.append(data := memoryview(path.read_bytes()))
        for start in re.finditer(rb"\x78[\x01\x9c]", data):
            with suppress(zlib.error):
                found.append(zlib.decompressobj().decompress(data[start.start() :][: 2**21]))
    return b"".join(found)


@pytest.fixture
def url():
    with RedisServer("requirepass s3cret", password="s3cret") as server:
        yield server.url.replace("//", "//:s3cret@")


@pytest.mark.parametrize(
    "given",
    [
        "redis://:s3cret@127.0.0.1:1",
        "redis://s3cret@127.0.0.1:1",
        "unix:///nowhere?password=s3cret",
        "rediss://127.0.0.1:1?ssl_password=s3cret",
        "redis+cluster://:s3cret@127.0.0.1:1",
        "redis+sentinel://127.0.0.1:1/main?sentinel_password=s3cret&sentinel_username=s3cret",
        redis.Redis("127.0.0.1", 1, password=b"s3cret"),
    ],
    ids=["password", "token", "query", "tls-key", "cluster", "sentinel", "client"],
)
def test_login_is_in_no_file(make_guard, state_dir, workers, given):
    # Elsewhere, since a process that reads the file drops some of its own locks.
    workers.hold(lambda: make_guard(ONCE, redis=given).limiter("sms", "1/day"))
    found = contents(state_dir)
    assert b'"once"' in found
    assert not [each for each in (b"s3cret", b"s3cret".hex().encode()) if each in found]


@pytest.mark.parametrize("kind", ["gunicorn-gevent", "gunicorn-preload", "uwsgi"])
def test_command_logs_in_though_no_request_has_been_guarded(cli, tmp_path, url, kind):
    env = {"GUARD": json.dumps({"name": "api", "max_keys": 1000, "redis": url})}
    with serve(kind, "tests.cli.app:app", tmp_path, workers=2, env=env):
        assert cli("reset", "once").out.endswith("on every host.\n")


def test_login_lasts_while_any_worker_runs_and_no_longer(
    cli, make_guard, workers, url, monkeypatch
):
    first, second = (workers.hold(lambda: make_guard(ONCE, redis=url)) for _ in range(2))
    workers.run(lambda: bool(make_guard(ONCE, redis=url.replace("s3cret", "wrong"))))
    first.kill()
    assert cli("reset", "once").status == 0
    second.kill()
    assert "give --redis URL" in cli("reset", "once", "--stopped").failure
    monkeypatch.setenv("PYGUARD_REDIS", url)
    assert cli("reset", "once", "--stopped").status == 0


def test_closed_guard_keeps_no_login(cli, make_guard, url):
    make_guard(ONCE, redis=url).close()
    assert "give --redis URL" in cli("reset", "once", "--stopped").failure


def test_worker_that_has_closed_its_descriptors_still_has_the_login(cli, url):
    with ReleasedWorker({"PYTHONPATH": os.environ.get("PYTHONPATH", "")}) as daemon:
        daemon.run(f"guard = Guard('api', [Rule('once', rate='1/day')], redis={url!r}, max_keys=9)")
        daemon.run("os.closerange(3, 256)")
        assert cli("reset", "once").status == 0


@pytest.mark.parametrize("rules", [1, 300], ids=["small-regions", "large-regions"])
def test_login_that_the_release_left_is_erased(make_guard, state_dir, rules):
    with ReleasedWorker() as old:
        old.run(f"""
        rules = [Rule(os.urandom(32).hex(), rate="1/s") for _ in range({rules})]
        guard = Guard("test", rules, redis="redis://:s3cret@127.0.0.1:1", max_keys=1000)
        for number in range(12):
            guard.limiter(f"l{{number}}", "1/day")
        """)
        assert contents(state_dir).count(b"s3cret") >= 8
        before = next(state_dir.iterdir()).read_bytes()
        make_guard().close()
    assert b"s3cret" not in contents(state_dir)
    # Nor is the end of a longer manifest left behind a shorter one.
    after = next(state_dir.iterdir()).read_bytes()
    for start in re.finditer(rb"\x78\x01", before):
        stream = zlib.decompressobj()
        with suppress(zlib.error):
            if b"s3cret" in stream.decompress(region := before[start.start() :][: 2**21]):
                end = start.start() + len(region) - len(stream.unused_data)
                assert before[end - 16 : end] != after[end - 16 : end]


def test_release_goes_on_beside_a_manifest_without_the_login(cli, make_guard, url, state_dir):
    with ReleasedWorker() as old:
        old.run(f"guard = Guard('test', redis={url!r}, max_keys=1000)")
        make_guard(ONCE, redis=url)
        old.run("""
        from pyguard.cli import main
        guard.limiter("sms", "1/day").allow(), guard.stats()
        """)
        commands = [["status"], ["rules", "show"], ["reset", "once", "--redis", url]]
        assert old.eval(f"[main(words) for words in {commands}]") == [0, 0, 0]
        assert old.eval("main(['reset', 'once'])") == 1
        assert cli("reset", "sms").status == 0
        assert b"s3cret" not in contents(state_dir)
