import asyncio
import time


def _polls(what, timeout):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        yield 0.002
    raise AssertionError(f"gave up waiting for {what}")


def wait_until(condition, timeout=20):
    """Return the condition's first true value."""
    for pause in _polls(condition, timeout):
        if value := condition():
            return value
        time.sleep(pause)
    return None


async def wait_until_async(condition, timeout=20):
    for pause in _polls(condition, timeout):
        if value := condition():
            return value
        await asyncio.sleep(pause)
    return None
