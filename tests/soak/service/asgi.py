"""The same views under Starlette, with the example's guard."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.soak.service import HOLD_SECONDS, SAMPLE, WAIT_SECONDS
from tests.soak.service.scan import engine_client, guard, semaphore

_threads = ThreadPoolExecutor(4)  # as many as the breaker lets through


@guard.breaker("engine")
async def ask_engine(path, sample=None, *, timeout):
    call = partial(engine_client.call_engine, path, sample, timeout=timeout)
    return await asyncio.wrap_future(_threads.submit(call))


async def realtime_scan(request):
    return JSONResponse(await ask_engine(f"/hashes/{request.query_params['sha256']}", timeout=3))


async def full_scan(request):
    return JSONResponse(await ask_engine("/scan", await request.body(), timeout=10))


async def upload(request):
    return JSONResponse({}, 200 if await request.body() == SAMPLE else 422)


async def hold(request):
    async with AsyncExitStack() as held:
        for _ in range(request.path_params["slots"]):
            await held.enter_async_context(semaphore.slot(wait=WAIT_SECONDS))
        start = time.monotonic()
        await asyncio.sleep(HOLD_SECONDS)
        return JSONResponse([start, time.monotonic()])


async def stats(_):
    return JSONResponse(guard.stats())


def _answer(status):
    async def answer(*_):
        return JSONResponse({}, status)

    return answer


app = Starlette(
    routes=[
        Route("/scan/realtime", realtime_scan),
        Route("/scan/full", full_scan, methods=["POST"]),
        Route("/upload", upload, methods=["POST"]),
        Route("/hold/{slots:int}", hold),
        Route("/healthz", _answer(200)),
        Route("/stats", stats),
    ],
    exception_handlers={
        ClientDisconnect: _answer(400),
        engine_client.EngineError: _answer(502),
        TimeoutError: _answer(504),
    },
)
# Imported only now that the release is chosen.
app.add_middleware(import_module("pyguard.middleware").ASGIMiddleware, guard=guard)
