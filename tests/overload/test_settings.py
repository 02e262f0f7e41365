import copy
from datetime import timedelta

import pytest

from pyguard import ConfigError, Guard, Overload, Rule


def test_defaults():
    overload = Overload(0.25)
    assert (overload.cpu, overload.memory, overload.decay, overload.floor) == (0.8, 0.7, 0.2, 0.1)
    assert overload == copy.deepcopy(overload) == Overload(max_wait=0.25) != Overload(0.5)
    with pytest.raises(AttributeError, match="cannot assign to field"):
        overload.cpu = 0.5


@pytest.mark.parametrize("max_wait", [0.25, "250ms", timedelta(milliseconds=250)])
def test_max_wait_is_a_duration(make_guard, max_wait):
    assert make_guard(overload=Overload(max_wait))._parts.settings.overload._parsed == 250_000_000


def test_max_wait_has_no_default():
    with pytest.raises(ConfigError, match="max_wait is needed"):
        Overload()


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *(("max_wait", value) for value in (0, -1, "soon", True, 601, float("nan"))),
        *(("cpu", value) for value in (0, 80, "80%", True, float("nan"))),
        *(("decay", value) for value in (0.09, 0.51, None)),
        *(("floor", value) for value in (0, 1.1, None)),
        ("memory", 70),
        ("sampler", (0.5, 0.5)),
        ("sampler", lambda request: (0, 0)),
        ("max_weight", 1),
    ],
)
def test_bad_setting_is_named(setting, value):
    with pytest.raises(ConfigError, match=f"overload.*{setting}"):
        Overload(**{"max_wait": 1, setting: value})


@pytest.mark.parametrize("value", [True, 0.25, Overload, {}, {"max_wait": 1, "self": 1}])
def test_guard_needs_an_overload_or_its_settings(make_guard, value):
    with pytest.raises(ConfigError, match="overload"):
        make_guard(overload=value)


def test_adaptive_needs_overload(make_guard):
    with pytest.raises(ConfigError, match=r'rule "a": adaptive.*overload'):
        make_guard(Rule("a", rate="1/second", adaptive=True))
    with pytest.raises(ConfigError, match=r'rule "a": adaptive.*overload'):
        make_guard().publish('[[rules]]\nname = "a"\nrate = "1/second"\nadaptive = true')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('max_wait = "250ms"\ndecay = 0.5', Overload("250ms", decay=0.5)),
        ("max_wait = false\nmemory = false", Overload(None, memory=None)),
    ],
)
def test_file_has_an_overload_table(tmp_path, text, expected):
    path = tmp_path / "pyguard.toml"
    path.write_text(f'name = "api"\n[overload]\n{text}')
    with Guard.from_file(path) as guard:
        assert guard._parts.settings.overload == expected


@pytest.mark.parametrize(
    ("key", "message"), [("heder:X-Key", 'did you mean "header"'), ("param:team", "only a rule")]
)
def test_bad_key_is_named(key, message):
    with pytest.raises(ConfigError, match=f"overload: key.*{message}"):
        Overload(0.25, key=key)
