"""How adaptive rules follow CPU and memory: one pure step for each second."""

from typing import NamedTuple

from pyguard.config.overload import Overload

_FASTEST_RISE = 1.15  # a second: from a floor of 0.1 to 100% in 17 s
# Shares of the CPU threshold. A rise that crossed it would be cut, and that is a swing.
_RISE_BELOW = 0.925  # above this, the scale holds still
_TARGET = 0.96
_NEAR_THRESHOLD = 0.98
_HOLD_SECONDS = 30  # after this long below that, the load may not be the rules' doing
_SLOW_RISE = 1.004
_LAG = 0.35  # how much of a reading may be due to the scale of the second before


class Scale(NamedTuple):
    by_cpu: float = 1.0
    by_memory: float = 1.0
    held: int = 0  # seconds
    rise: float = 1.0  # the latest factor, which readings do not yet show in full

    @property
    def capacity(self) -> float:
        return self.by_cpu

    @property
    def refill(self) -> float:
        return min(self.by_cpu, self.by_memory)


def _by_cpu(scale: Scale, cpu: float, settings: Overload) -> tuple[float, int]:
    load = cpu / settings.cpu if settings.cpu else 0
    if load > 1:
        return max(settings.floor, scale.by_cpu * (1 - settings.decay)), 0
    load *= scale.rise**_LAG
    if load >= _RISE_BELOW:
        held = scale.held + 1 if load < _NEAR_THRESHOLD else 0
        return min(1, scale.by_cpu * (_SLOW_RISE if held > _HOLD_SECONDS else 1)), held
    # Even if CPU follows the scale in full, this does not take it over the threshold.
    room = _TARGET / max(load, 0.01)
    fastest = max(_FASTEST_RISE, min(2, 0.1 / scale.by_cpu))  # a lower floor is left as soon
    return min(1, scale.by_cpu * min(room, fastest)), 0


def _by_memory(scale: Scale, memory: float, settings: Overload) -> float:
    """Memory may not fall with traffic, so the scale goes only as low as the excess is large."""
    threshold = settings.memory or 1
    excess = (memory - threshold) / (1 - threshold) if memory > threshold else 0
    target = 1 - (1 - settings.floor) * excess
    if scale.by_memory > target:
        return max(target, scale.by_memory * (1 - settings.decay))
    return min(target, max(scale.by_memory * _FASTEST_RISE, min(0.1, scale.by_memory * 2)))


def step(scale: Scale, cpu: float, memory: float, settings: Overload) -> Scale:
    """The scale after a second with these readings, each from 0 to 1."""
    by_cpu, held = _by_cpu(scale, cpu, settings)
    rise = max(1, by_cpu / scale.by_cpu)
    return Scale(by_cpu, _by_memory(scale, memory, settings), held, rise)
