"""What the public classes of settings have in common."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

from pyguard.config.errors import read

T = TypeVar("T")

_MOST_ITEMS = 1_000_000  # more than any setting takes


class Frozen:
    """Keeps its arguments as given, and cannot change once it has its ``_parsed``.

    Not a dataclass: importing that module would take half as long again as all of pyguard.
    """

    _owner: str

    def __setattr__(self, setting: str, value: object) -> None:
        if "_parsed" in vars(self):
            raise AttributeError(f"{self._owner} cannot be changed; make a new one")
        if isinstance(value, Iterator) and not callable(value):  # it is read again for a pickle
            value = tuple(islice(value, _MOST_ITEMS))
        super().__setattr__(setting, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._given() == other._given()

    def __hash__(self) -> int:
        return hash(self._owner)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._given()), ()

    def __repr__(self) -> str:
        (_, first), *rest = self._given().items()
        return f"{type(self).__name__}({first!r}{''.join(f', {n}={v!r}' for n, v in rest)})"

    def _given(self) -> dict[str, Any]:
        """The first argument, and the settings that differ from their defaults."""
        defaults = type(self).__init__.__kwdefaults__ or {}
        return {
            setting: value
            for setting, value in vars(self).items()
            if not setting.startswith("_")
            and (setting not in defaults or value != defaults[setting])
        }

    def _read(self, setting: str, parse: Callable[[Any], T]) -> T:
        return read(self._owner, setting, getattr(self, setting), parse)
