"""Validators for simple values. Each returns the value to use, or raises ``ValueError``."""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from pyguard._native.shm.records import MAX_NAMES
from pyguard.config.errors import read, show, suggest

T = TypeVar("T")

MAX_NAME_BYTES = 200
MAX_NUMBER = 10**14
MAX_ITEMS = 1000


def name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text, and not empty")
    if len(value.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"must be at most {MAX_NAME_BYTES} bytes long")
    return str.__str__(value)


def integer(least: int, most: int = MAX_NUMBER) -> Callable[[object], int]:
    def check(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"must be a whole number from {least} to {most:,}")
        return value

    return check


def fraction(least: float, most: float) -> Callable[[object], float]:
    def check(value: object) -> float:
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not least <= value <= most
        ):
            raise ValueError(f"must be a share from {least:g} to {most:g}, such as 0.5")
        return value

    return check


def one_of(choices: Collection[str]) -> Callable[[object], str]:
    def check(value: object) -> str:
        word = value.strip().lower() if isinstance(value, str) else ""
        if word not in choices:
            raise ValueError(f"not known; {suggest(word, choices)}")
        return word

    return check


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be True or False")
    return value


def cost(value: object) -> float:
    if not isinstance(value, int | float) and hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, OverflowError):
            value = float(value)  # a Decimal from a database, say
    if not isinstance(value, int | float) or not value >= 0:
        raise ValueError("must be a number, 0 or more")
    return min(value, 1e300)


def fixed_cost(value: object) -> float:
    if cost(value) > MAX_NUMBER:
        raise ValueError(f"must be at most {MAX_NUMBER:,}, the largest burst")
    return cost(value)


def any_function(value: object) -> Callable[..., Any]:
    if not callable(value):
        raise ValueError("must be a callable")
    return value


def function(*parameters: str) -> Callable[[object], Callable[..., Any]]:
    """Return a validator for a synchronous callable that takes these arguments."""

    def check(value: object) -> Callable[..., Any]:
        candidate = any_function(value)
        # What these return is always true: as an exemption, one would exempt everybody.
        for code in (candidate, type(candidate).__call__):
            if inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code):
                raise ValueError("must be a plain function, not an async one")
            if inspect.isgeneratorfunction(code):
                raise ValueError("must be a plain function, not a generator")
        try:
            inspect.signature(candidate, follow_wrapped=False).bind(*parameters)
        except TypeError:
            raise ValueError(f"must take the arguments ({', '.join(parameters)})") from None
        except ValueError:
            pass  # some built-in callables have no signature
        return candidate

    return check


def optional(check: Callable[[Any], T]) -> Callable[[object], T | None]:
    return lambda value: None if value is None else check(value)


def as_list(value: object, most: int = MAX_ITEMS, what: str = "entries") -> list[Any]:
    """Return a collection's items as a list. A single value gives one item, and None none."""
    # Not any iterable: text is one, and so is an address range.
    if isinstance(value, list | tuple | Set | ValuesView | deque | Iterator):
        if len(items := list(islice(value, most + 1))) > most:
            raise ValueError(f"give at most {most:,} {what}")
        return items
    return [] if value is None else [value]


def one_or_more(check: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    def check_all(value: object) -> tuple[T, ...]:
        items = as_list(value)
        if not items:
            raise ValueError("must not be empty")
        return tuple(check(item) for item in items)

    return check_all


def named_tables(
    kind: str, parse: Callable[[str, Mapping[str, object]], T]
) -> Callable[[object], dict[str, T]]:
    """Return a validator for a dict of each breaker's or semaphore's settings. None is empty."""

    def check(value: object) -> dict[str, T]:
        if value is None:
            return {}
        tables = list(value.values()) if isinstance(value, Mapping) else []
        if not isinstance(value, Mapping) or not all(isinstance(it, Mapping) for it in tables):
            raise ValueError(f"must be a dict of each {kind}'s settings, by its name")
        if len(tables) > MAX_NAMES:
            raise ValueError(f"give at most {MAX_NAMES:,} {kind}s")
        names = [read(f"{kind} {show(each)}", "name", each, name) for each in value]
        return {each: parse(each, table) for each, table in zip(names, tables, strict=True)}

    return check
