from pyguard._native.overload.server_queue import ServerQueue
from pyguard.guard import parts_of


def hide_queue(guard):
    """Make a guard believe X-Request-Start, as it does where it cannot see that it is idle."""
    parts_of(guard).gate.shedder.find_queue = lambda *_: ServerQueue()
    return guard
