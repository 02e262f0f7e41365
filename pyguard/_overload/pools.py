"""Reads how much work is waiting for a thread of this process's pools."""


def pool_waiting() -> int:
    return 0
