"""A keyword wins over the environment, which wins over the file."""

import traceback

import pytest

from pyguard import ConfigError, Guard
from pyguard.config.guard import SETTINGS

# For each setting: its value in a file, in the environment and as a keyword; and where it shows.
SOURCES = {
    "redis": (
        [f"redis://127.0.0.1:{port}" for port in (1, 2, 3)],
        lambda settings: settings.redis and settings.redis.options["port"],
    ),
    "zookeeper": (
        [f"127.0.0.1:{port}" for port in (1, 2, 3)],
        lambda settings: settings.zookeeper and int(settings.zookeeper.options["hosts"][-1]),
    ),
}


@pytest.fixture
def load(tmp_path):
    def load(text, **keywords):
        (path := tmp_path / "pyguard.toml").write_text(f'name = "api"\nmax_keys = 10\n{text}')
        with Guard.from_file(path, **keywords) as guard:  # never used, so it connects to nothing
            return guard._parts.settings

    return load


@pytest.mark.parametrize("setting", SOURCES)
def test_order_of_precedence(load, make_guard, monkeypatch, setting):
    (in_file, in_environment, keyword), port = SOURCES[setting]
    line, variable = f'{setting} = "{in_file}"', f"PYGUARD_{setting.upper()}"
    monkeypatch.setenv(variable, " ")
    assert (port(load(line)), port(make_guard()._parts.settings)) == (1, None)
    monkeypatch.setenv(variable, in_environment + "\n")
    assert [port(load(line)), port(load("")), port(make_guard()._parts.settings)] == [2, 2, 2]
    assert port(load(line, **{setting: keyword})) == 3
    assert port(load(line, **{setting: None})) is None


@pytest.mark.parametrize(
    ("text", "enabled"),
    [("0", False), ("False", False), (" off", False), ("no", False), ("1", True), ("TRUE", True)],
)
def test_environment_switches_a_guard(load, make_guard, monkeypatch, text, enabled):
    monkeypatch.setenv("PYGUARD_ENABLED", text)
    assert make_guard().limiter("none", "0/day").allow() is not enabled
    assert load(f"enabled = {str(not enabled).lower()}").enabled is enabled
    assert make_guard(enabled=not enabled).enabled is not enabled


@pytest.mark.parametrize("variable", ["PYGUARD_REDIS", "PYGUARD_ZOOKEEPER", "PYGUARD_ENABLED"])
@pytest.mark.parametrize(
    "text", ["redis://:hunter2@cache:port", "ann:hunter2@", "redis://:[hunter2@/]#", "hunter2 x"]
)
def test_bad_variable_is_named_and_not_shown(load, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ConfigError, match=f'guard "api": {variable}: ') as caught:
        load("")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_file_can_give_every_setting_that_is_not_code(load, make_guard):
    settings = load("""
        state_dir = "run"
        exempt = ["/healthz", "192.0.2.0/24"]
        trusted_proxies = 1
        client_header = "CF-Connecting-IP"
        blocks = ["198.51.100.0/24"]
        semaphores.engine = { limit = 6 }
        ipv6_prefix = 56
        headers = "legacy"
        redis = "redis://127.0.0.1:1"
        redis_timeout = "50ms"
        zookeeper = { hosts = "127.0.0.1:1", auth_data = [["digest", "ann:secret"]] }
        enabled = false
        overload = { max_wait = false, cpu = 0.9, memory = false, decay = 0.3, floor = 0.2 }
        breakers.engine = { slow = "1s", quorum = 1 }
        rules = [{ name = "all", rate = "1/day", adaptive = true, breaker = { probes = 1 } }]
    """)
    default = make_guard(clock=None)._parts.settings
    unchanged = {name for name in SETTINGS if getattr(settings, name) == getattr(default, name)}
    assert unchanged == {"on_refusal", "clock"}
