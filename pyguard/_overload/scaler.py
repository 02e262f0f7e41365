"""The elected worker's task of sampling CPU and memory, and storing the host's scale."""

from collections.abc import Callable
from statistics import median_low

from pyguard._native.overload.scaling import read_load, write_load
from pyguard._native.shm.host import Attachment
from pyguard._overload.scale import Scale, step
from pyguard._runtime.logs import catch_errors, fields, logger
from pyguard.config.durations import SECOND
from pyguard.config.overload import Overload

Sample = tuple[float, float]

_IDLE: Sample = (0, 0)


def _fraction(reading: float | None) -> float:
    """A reading that is missing or not a number must shed nothing."""
    return min(float(reading), 1) if reading is not None and reading > 0 else 0


class Scaler:
    def __init__(
        self,
        attachment: Attachment,
        settings: Overload,
        sampler: Callable[[], Sample],
        has_adaptive_rules: Callable[[], bool],
    ) -> None:
        def sample() -> Sample:
            cpu, memory = sampler() or _IDLE
            return _fraction(cpu), _fraction(memory)

        self._attachment = attachment
        self._settings = settings
        self._has_adaptive_rules = has_adaptive_rules
        self._sample = catch_errors(sample, "overload: sampler", _IDLE, "the host is taken as idle")
        capacity, refill, *reading = read_load(attachment.host)  # where the last worker left it
        by_memory = refill if refill < capacity else 1
        self._scale = Scale(max(capacity, settings.floor), max(by_memory, settings.floor))
        self._reading: Sample = reading[0], reading[1]
        self._has_warned = refill < 1 and has_adaptive_rules()
        self._samples = [self._reading if refill < 1 else _IDLE]
        self._sampled = self._stepped = attachment.now()

    def tick(self) -> None:
        now = self._attachment.now()
        self._stepped = min(self._stepped, now)  # a test may have given the real clock back
        if now != self._sampled:  # a fake clock may stand still
            self._sampled = now
            self._samples.append(self._sample())
        if now - self._stepped >= SECOND:
            self._stepped = max(self._stepped + SECOND, now - SECOND // 2)
            self._step()
        write_load(self._attachment.host, self._scale.capacity, self._scale.refill, *self._reading)

    def stop(self) -> None:
        """The scale stays, for the next worker."""

    def _step(self) -> None:
        # With the last sample of the second before, there are always two: a lone spike loses.
        cpu, memory = (median_low(each) for each in zip(*self._samples, strict=True))
        del self._samples[:-1]
        self._reading = cpu, memory
        self._scale = step(self._scale, cpu, memory, self._settings)
        if self._scale.refill < 1 and not self._has_warned and self._has_adaptive_rules():
            self._has_warned = True
            message = "CPU is at %.0f%% and memory at %.0f%%: adaptive rules are scaled down"
            extra = fields("scale.down", cpu=cpu, memory=memory, scale=self._scale.refill)
            logger().warning(message, cpu * 100, memory * 100, extra=extra)
        elif self._scale.refill == 1 and self._has_warned:
            self._has_warned = False
            extra = fields("scale.back", cpu=cpu, memory=memory, scale=1.0)
            logger().info("adaptive rules are back at 100%", extra=extra)
