"""How adaptive rules follow CPU and memory: one pure step for each second."""

from typing import NamedTuple

from pyguard.config.overload import Overload

_FASTEST_RISE = 1.15  # a second: from a floor of 0.1 to whole in 17 s
_MARGIN = 0.05  # under the CPU threshold, where the scale holds still
_HOLD_SECONDS = 30  # and then creeps up, in case the load is not the rules' doing
_CREEP = 1.01


class Scale(NamedTuple):
    by_cpu: float = 1.0
    by_memory: float = 1.0
    held: int = 0  # seconds

    @property
    def capacity(self) -> float:
        return self.by_cpu

    @property
    def refill(self) -> float:
        return min(self.by_cpu, self.by_memory)


def _by_cpu(scale: Scale, cpu: float, settings: Overload) -> tuple[float, int]:
    threshold = settings.cpu or 2
    if cpu > threshold:
        return max(settings.floor, scale.by_cpu * (1 - settings.decay)), 0
    calm = threshold * (1 - _MARGIN)
    if cpu >= calm:
        rise = _CREEP if scale.held >= _HOLD_SECONDS else 1
        return min(1, scale.by_cpu * rise), scale.held + 1
    # Even if CPU follows the scale in full, this does not take it over the threshold.
    rise = min(_FASTEST_RISE, (threshold + calm) / 2 / max(cpu, 0.01))
    least = 0.1 if rise == _FASTEST_RISE else 0  # so that a lower floor is left as soon
    return min(1, max(scale.by_cpu * rise, min(least, scale.by_cpu * 2))), 0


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
    return Scale(by_cpu, _by_memory(scale, memory, settings), held)
