"""The settings that the environment can give, which keeps addresses and secrets out of files."""

import os
from typing import Any, Final

VARIABLES = {
    "redis": "PYGUARD_REDIS",
    "zookeeper": "PYGUARD_ZOOKEEPER",
    "enabled": "PYGUARD_ENABLED",
}
DEFAULTS = {"redis": None, "zookeeper": None, "enabled": True}

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "off"), False)


class _FromEnvironment:
    def __repr__(self) -> str:
        return "<from the environment>"


# The default of those keywords. It cannot be None: `redis=None` has to win over PYGUARD_REDIS.
FROM_ENVIRONMENT: Final[Any] = _FromEnvironment()


def from_environment() -> dict[str, str]:
    """Return the variables that are set and not empty, keyed by the setting's name."""
    found = {setting: os.environ.get(name, "").strip() for setting, name in VARIABLES.items()}
    return {setting: text for setting, text in found.items() if text}


def parse_flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError("must be true or false; 1 or 0, yes or no, and on or off will do too")
    return _FLAGS[text.lower()]
