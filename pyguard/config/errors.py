"""How a bad setting is reported: where it is, what is wrong, and what would be right."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

SECRET = {"redis", "zookeeper", "per_key"}  # settings that may hold a password or a client's key


class ConfigError(ValueError):
    """A setting is wrong. The message names the rule and the setting."""

    __module__ = "pyguard"


def show(value: object) -> str:
    """Format a value for an error or a log: quoted, on one line, at most 120 characters."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # a number with thousands of digits, or as many lists
        text = f"<{type(value).__name__}>"
    if isinstance(value, str) and '"' not in value:
        text = f'"{text[1:-1]}"'
    return text if len(text) <= 120 else text[:117] + "..."


def brief(reason: object) -> str:
    """Shorten a message to 300 characters, keeping its end, where the advice is."""
    text = str(reason)
    return text if len(text) <= 300 else f"{text[:100]}...{text[-197:]}"


def suggest(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower()[:100], choices, n=1)
    return f'did you mean "{close[0]}"?' if close else f"use one of {', '.join(choices)}"


def reject_unknown(owner: str, given: Iterable[object], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(f"{owner}: unknown setting {show(name)}; {suggest(str(name), known)}")


def reject_conflicts(
    kind: str, name: str, known: Mapping[str, object], given: Mapping[str, object]
) -> None:
    """The code may give a named thing's settings in several places, but they must agree."""
    for setting, value in given.items():
        if known.get(setting, value) != value:
            raise ConfigError(
                f"{kind} {show(name)}: {setting} differs from the settings that this {kind} "
                "has already; give them in one place, and elsewhere only its name"
            )


def quotes_hint(value: object, parse: Callable[[Any], object]) -> str:
    """Advise removing the quotes, if the string would be valid as a number or a boolean."""
    if not isinstance(value, str):
        return ""
    word = value.strip().lower()
    # TOML has no None, and says false instead.
    meanings: list[object] = {"true": [True], "false": [False, None]}.get(word, [])  # type: ignore[assignment]
    for number in (int, float):
        with suppress(ValueError):
            meanings.append(number(word))
    for meaning in meanings:
        with suppress(ValueError):
            parse(meaning)
            return "; write it without the quotes"
    return ""


def read(owner: str, setting: str, value: object, parse: Callable[[Any], T]) -> T:
    """Parse one setting, turning the parser's ``ValueError`` into a ``ConfigError``.

    ``owner`` says whose setting it is, such as ``rule "login"``.
    """
    try:
        return parse(value)
    except ConfigError:
        raise
    except ValueError as error:
        reason = brief(error)
    # Raised out here, so that it does not carry the first error, which may quote a secret.
    if setting in SECRET:
        raise ConfigError(f"{owner}: {setting}: {reason}")
    raise ConfigError(f"{owner}: {setting} {show(value)}: {reason}{quotes_hint(value, parse)}")
