"""Runs a ``LoopTurns``' ticker on the current event loop: asyncio's, trio's or gevent's."""

import sys
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from pyguard._native.overload.loop_turns import LoopTurns
from pyguard._runtime.libraries import imported, in_greenlet, loop_run, running_loop


def current_loop(*, is_asgi: bool) -> Any:
    """The loop that serves this request, or ``None``. For trio and gevent, an object of theirs."""
    if not is_asgi:
        return sys.modules["gevent"].get_hub() if in_greenlet() else None
    if (loop := running_loop()) is not None:
        return loop
    # Django runs middleware in a thread, if any below it is synchronous.
    with suppress(AttributeError):
        return imported("asgiref.sync", "SyncToAsync").threadlocal.main_event_loop
    return None


def watch(loop: Any, *, runs_in_order: bool) -> LoopTurns:
    if hasattr(loop, "switch"):
        return LoopTurns(partial(_on_gevent, loop), runs_in_order)
    start = partial(_on_asyncio, loop) if hasattr(loop, "call_soon") else partial(_on_trio, loop)
    turns = LoopTurns(start, runs_in_order)
    _note_run(turns)
    return turns


def _note_run(turns: LoopTurns) -> None:
    if turns.run is None:
        turns.run = loop_run()


def _on_asyncio(loop: Any, turns: LoopTurns) -> None:
    context = Context()  # an empty one, so that the ticker keeps no request alive

    def tick() -> None:
        if (seconds := turns.tick()) == 0:
            loop.call_soon(tick, context=context)
        elif seconds:
            _note_run(turns)
            loop.call_later(seconds, tick, context=context)

    with suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(tick, context=context)


def _on_trio(token: Any, turns: LoopTurns) -> None:
    trio = sys.modules["trio"]

    async def run() -> None:
        while (seconds := turns.tick()) is not None:
            await trio.sleep(seconds)

    def spawn() -> None:
        with suppress(RuntimeError):  # the run is ending
            trio.lowlevel.spawn_system_task(run, context=Context())

    with suppress(trio.RunFinishedError):
        token.run_sync_soon(spawn)


def _on_gevent(hub: Any, turns: LoopTurns) -> None:
    def tick(last: Any) -> None:
        if last is not None:
            last.close()
        if (seconds := turns.tick()) is not None:
            timer = hub.loop.timer(seconds, ref=False)
            timer.start(tick, timer, update=True)

    hub.loop.run_callback_threadsafe(tick, None)
