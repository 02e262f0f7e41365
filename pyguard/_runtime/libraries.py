"""Asks the libraries that the app has imported how it runs. It imports none of them.

Another thread may be half-way through such an import, so a module may lack any of its names.
"""

import sys
import weakref
from contextlib import suppress
from typing import Any


def imported(module: str, name: str) -> Any:
    """A module's attribute, or ``None`` if the app has not imported that yet."""
    return getattr(sys.modules.get(module), name, None)


def running_loop() -> Any:
    """This thread's asyncio loop or trio token, or ``None``."""
    if (find := imported("asyncio", "_get_running_loop")) and (loop := find()) is not None:
        return loop
    with suppress(AttributeError, RuntimeError):
        return imported("trio", "lowlevel").current_trio_token()
    return None


def loop_run() -> weakref.ref[Any] | None:
    """A reference that dies when the running loop stops, or ``None`` if there can be none.

    A loop installs new hooks for async generators each time that it is run, and drops them after.
    """
    with suppress(TypeError):
        return weakref.ref(sys.get_asyncgen_hooks().firstiter)
    return None


def in_greenlet() -> bool:
    if (greenlet := imported("gevent", "Greenlet")) is None:
        return False
    is_patched = imported("gevent.monkey", "is_module_patched")
    current = imported("gevent", "getcurrent")
    return bool(
        (current and isinstance(current(), greenlet)) or (is_patched and is_patched("socket"))
    )
