"""What ``Rule``, ``Overload`` and ``Guard`` share in taking settings as keywords."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, ClassVar, Self, TypeVar

from pyguard.config.errors import SECRET, read, reject_unknown, show
from pyguard.config.values import MAX_ITEMS

T = TypeVar("T")


def rejects_unknown_settings(cls: type[T]) -> type[T]:
    """Make an unknown keyword a ``ConfigError`` with a suggestion, instead of a ``TypeError``.

    A ``**unknown`` parameter would do that too, but would hide the mistake from type checkers.
    """
    init, kind = cls.__init__, cls.__name__.lower()
    known = list(inspect.signature(cls).parameters)

    @functools.wraps(init, (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"))
    def checked_init(self: T, /, *args: Any, **given: Any) -> None:
        name = args[0] if args else given.get("name")
        reject_unknown(f"{kind} {show(name)}" if "name" in known else kind, given, known)
        init(self, *args, **given)

    cls.__init__ = checked_init  # type: ignore[method-assign,assignment]
    return cls


@dataclass(frozen=True, eq=False, repr=False)
class Frozen:
    """Base of the settings dataclasses. Their fields hold the arguments as the user gave them."""

    _owner: ClassVar[str]  # how error messages name the object

    def __post_init__(self) -> None:
        for setting, value in list(vars(self).items()):
            # An iterator can be read only once, but publishing and pickling read it again.
            if isinstance(value, Iterator) and not callable(value):
                object.__setattr__(self, setting, list(islice(value, MAX_ITEMS + 1)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._given() == other._given()

    def __hash__(self) -> int:
        return hash(self._owner)  # fields may be lists

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._given()), ()

    def __repr__(self) -> str:
        (_, first), *rest = self._given().items()
        shown = "".join(f", {name}={'...' if name in SECRET else repr(its)}" for name, its in rest)
        return f"{type(self).__name__}({first!r}{shown})"

    def _given(self) -> dict[str, Any]:
        """Return the positional settings, and the keyword-only ones that are not at the default."""
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.init and (not each.kw_only or getattr(self, each.name) != each.default)
        }

    def _read(self, setting: str, parse: Callable[[Any], T]) -> T:
        return read(self._owner, setting, getattr(self, setting), parse)
