"""The settings of overload control."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pyguard.config import values
from pyguard.config.durations import MILLISECOND, SECOND, Duration, duration
from pyguard.config.errors import ConfigError
from pyguard.config.frozen import Frozen, rejects_unknown_settings
from pyguard.config.keys import Key, KeySetting, parse_parts

parse_max_wait = values.optional(duration(MILLISECOND, 600 * SECOND))


class _Required:
    def __repr__(self) -> str:
        return "REQUIRED"  # as a signature shows it


_NOT_GIVEN: Any = _Required()


@rejects_unknown_settings
@dataclass(frozen=True, eq=False, repr=False)
class Overload(Frozen):
    """Turns on shedding by queue age, and the scaling of ``adaptive`` rules by CPU and memory.

        Guard("api", overload=Overload(max_wait=0.25))

    A request that has queued for longer than ``max_wait`` gets a 503. Start at half of your
    clients' time-out; ``None`` sheds nothing. ``key`` tells clients apart, so that heavy ones are
    shed first, and ``"global"`` turns that off.

    While more than the share ``cpu`` or ``memory`` is in use, adaptive rules lose up to ``decay``
    of their rate each second, down to ``floor``. ``sampler`` returns ``(cpu, memory)`` as
    fractions, in place of the host's readings.
    """

    _owner = "overload"

    max_wait: Duration | None = _NOT_GIVEN
    cpu: float | None = 0.8
    memory: float | None = 0.7
    decay: float = 0.2
    floor: float = 0.1
    _: KW_ONLY
    key: KeySetting | Sequence[KeySetting] = "ip"
    sampler: Callable[[], tuple[float, float]] | None = None
    _parsed: int = field(init=False)  # max_wait in nanoseconds, or 0
    _key: tuple[Key, ...] = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_wait is _NOT_GIVEN:
            raise ConfigError(
                "overload: max_wait is needed: about half of the time that clients wait for an "
                "answer, or None (in a file, false) to shed nothing by queue age"
            )
        self._read("cpu", values.optional(values.fraction(0.01, 1)))
        self._read("memory", values.optional(values.fraction(0.01, 1)))
        self._read("decay", values.fraction(0.1, 0.5))
        self._read("floor", values.fraction(0.001, 1))
        self._read("sampler", values.optional(values.function()))
        object.__setattr__(self, "_key", self._read("key", _client_key))
        object.__setattr__(self, "_parsed", self._read("max_wait", parse_max_wait) or 0)


def _client_key(value: object) -> tuple[Key, ...]:
    key = parse_parts(value)
    if any(part.source == "param" for part in key):
        raise ValueError("only a rule has a path with params; give a callable that reads the path")
    return key


def parse_overload(value: object) -> Overload:
    if isinstance(value, Mapping):
        # TOML has no None, and says false instead.
        given: dict[str, Any] = {str(n): None if v is False else v for n, v in value.items()}
        return Overload(**given)
    if not isinstance(value, Overload):
        raise ValueError("must be an Overload, or a dict of its settings")
    return value
