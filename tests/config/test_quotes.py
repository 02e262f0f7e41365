import pytest

from pyguard import ConfigError, Guard

RULE = '[[rules]]\nname = "r"\nrate = "1/day"\n'


def load(tmp_path, text):
    (tmp_path / "pyguard.toml").write_text(text)
    return Guard.from_file(tmp_path / "pyguard.toml", name="test", enabled=False)


@pytest.mark.parametrize(
    "text",
    [
        RULE + 'concurrency = "2"',
        RULE + 'burst = "1_000"',
        RULE + 'cost = "0.5"',
        RULE + 'shadow = "true"',
        RULE + 'breaker = "True"',
        RULE + 'breaker = { min_calls = "5" }',
        '[breakers.b]\nfailure_rate = "0.5"',
        'max_keys = "1000"',
        'trusted_proxies = "1"',
        '[overload]\nmax_wait = "false"',
        '[overload]\nmax_wait = 1\ncpu = "false"',
        '[zookeeper]\nhosts = "127.0.0.1:1"\nuse_ssl = "false"',
    ],
    ids=lambda text: text.splitlines()[-1],
)
def test_quoted_number_or_boolean_is_refused_for_its_quotes(tmp_path, text):
    with pytest.raises(ConfigError, match="write it without the quotes"):
        load(tmp_path, text)


@pytest.mark.parametrize("line", ['concurrency = "0"', 'concurrency = "two"', 'shadow = "1"'])
def test_quotes_are_not_blamed_if_the_value_is_wrong_without_them(tmp_path, line):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, RULE + line)
    assert "quotes" not in str(caught.value)
