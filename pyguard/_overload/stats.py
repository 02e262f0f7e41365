"""The host's load, as plain data."""

from typing import Any

from pyguard._native.gate.gate import Gate
from pyguard._native.overload.scaling import read_load
from pyguard._native.overload.shedding import PRIORITIES


def overload_stats(gate: Gate) -> dict[str, Any]:
    _, scale, cpu, memory = read_load(gate.attachment.host)
    shed, ages, microseconds = gate.shedder.counts()
    return {
        "scale": scale,
        "cpu": cpu,
        "memory": memory,
        "shed": dict(zip(PRIORITIES, shed, strict=True)),
        "has_signal": gate.shedder.has_signal,
        "queue_age": {
            "bounds": [0.004 * 2**bucket for bucket in range(len(ages) - 1)],
            "counts": ages,
            "sum": microseconds / 1e6,
        },
    }
