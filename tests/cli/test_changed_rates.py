"""``explain`` and ``reset`` on a bucket that another count has written."""

import pytest

from pyguard import Rule
from tests.support.clients import PEER


@pytest.mark.parametrize("has_redis", [False, True])
def test_published_count_keeps_the_tokens_used(cli, make_client, request, has_redis):
    redis = request.getfixturevalue("redis_server").url if has_redis else None
    client = make_client(Rule("r", rate="10/day"), redis=redis, redis_timeout=20)
    client.statuses(8)

    def explained(rate):
        client.guard.publish(f'[[rules]]\nname = "r"\nrate = "{rate}"')
        found = cli("explain", "GET", "/", "--client", PEER, "--json").json
        bucket = found["rules"][0]["buckets"][0]
        return bucket["remaining"], round(bucket["retry_after"] / 8640)

    assert explained("100/day") == (92, 0)
    assert explained("2/day") == (0, 7)
    assert cli("reset", "r", PEER).status == 0
    assert explained("100/day") == (100, 0)
