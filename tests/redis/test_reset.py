"""``pyguard reset`` where keys cannot be listed."""

from functools import partial

import pytest

from pyguard.cli import main
from tests.support.redis import RedisServer
from tests.support.twemproxy import twemproxy


@pytest.mark.parametrize(
    "start",
    [twemproxy, partial(RedisServer, 'rename-command SCAN ""')],
    ids=["hangs up", "refuses"],
)
def test_it_asks_for_a_key(make_guard, capsys, start):
    with start() as server:
        limiter = make_guard(redis=server.url, redis_timeout=20, clock=None).limiter("sms", "1/day")
        assert limiter.allow("ann")
        assert main(["reset", "sms"]) == 1
        assert "so give the KEY to reset" in capsys.readouterr().err
        assert not limiter.peek("ann")
        assert main(["reset", "sms", "ann"]) == 0
        assert limiter.allow("ann")
