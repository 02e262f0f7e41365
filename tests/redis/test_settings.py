import traceback

import pytest
import redis

from pyguard import ConfigError, Guard
from pyguard._redis.settings import parse_deployment
from tests.redis.hosts import link_threads


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("", "must start with"),
        (":s3cret@cache:6379", "must start with"),
        ("http://:s3cret@cache", "must start with"),
        ("redis://:s3cret", "bad host or port"),
        ("redis://app:s3cret", "bad host or port"),
        ("redis://:s3cret@", "bad host or port"),
        ("redis://:s3cret@cache:0", "bad host or port"),
        ("redis://:s3cret@cache:65536", "bad host or port"),
        ("redis://:s3cret@[::1", "bad host or port"),
        ("redis://:s3cret@a..b", "bad host or port"),
        ("redis://:12/s3cret@cache", "percent-encode"),
        ("redis://:12?s3cret@cache", "percent-encode"),
        ("redis://:12#s3cret@cache", "percent-encode"),
        ("redis://cache/s3cret", "number of a database"),
        ("redis://cache?db=s3cret", "bad value"),
        ("redis://cache?db=-1", "bad value"),
        ("redis://cache?pasword=s3cret", "unknown"),
        ("redis://cache?password=x&s3cret", "unknown"),
        ("redis://cache?credential_provider=s3cret", "unknown"),
        ("redis://cache?path=s3cret", "unknown"),
        ("redis://:s3cret@cache?ssl_cert_reqs=none", "needs rediss://"),
        ("rediss://cache?ssl_cert_reqs=s3cret", "does not accept"),
        ("rediss://:s3cret@cache?ssl_ca_certs=/no/such/file", "ssl_ca_certs"),
        ("rediss+unix:///run/redis.sock?password=s3cret", "not spoken on a Unix socket"),
        ("redis://:s3cret@a,b", "several hosts"),
        ("redis+sentinel://:s3cret@a,b", "name the service"),
        ("redis+cluster://:s3cret@a/1", "only database 0"),
        ("unix://:s3cret@cache/socket", "percent-encode|must be like"),
        (b"redis://:s3cret@cache", "must be a URL"),
        ({"password": "s3cret"}, "must be a URL"),
        (redis.Sentinel([], password="s3cret"), "master_for"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_value_is_a_config_error_without_the_password(value, reason):
    with pytest.raises(ConfigError, match=f'guard "test": redis: .*({reason})') as caught:
        Guard("test", redis=value)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("redis://cache", {"host": "cache", "port": 6379}),
        (" REDIS://[::1]:7/3\n", {"host": "::1", "port": 7, "db": 3}),
        ("redis://:a@b:c@cache/", {"host": "cache", "port": 6379, "password": "a@b:c"}),
        ("unix:///run/a%20b.sock?db=2", {"path": "/run/a b.sock", "db": 2}),
    ],
)
def test_url_is_read(url, options):
    assert parse_deployment(url).options == options


def test_new_guard_connects_to_nothing_and_shows_no_password(redis_proxy, make_guard):
    before = link_threads()
    guard = make_guard(redis=redis_proxy.url.replace("//", "//:s3cret@"))
    assert "s3cret" not in repr((guard, guard._parts.settings, guard.stats()))
    assert link_threads() <= before
    assert redis_proxy.connections == 0
