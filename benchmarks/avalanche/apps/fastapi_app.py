"""The service in FastAPI."""

import os
import time
import uuid
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from pyguard.middleware import ASGIMiddleware

from .common import HANDLER, database, get_guard, is_guarded, work_async


class Order(BaseModel):
    user: int


async def add_request_id(request: Request, call_next: Any) -> Any:
    request.state.request_id = uuid.uuid4().hex
    return await call_next(request)


def current_user() -> int:
    return 1


app = FastAPI()
# What is added last is outermost.
if is_guarded("last"):
    app.add_middleware(ASGIMiddleware, guard=get_guard())
app.middleware("http")(add_request_id)
app.add_middleware(GZipMiddleware)
app.add_middleware(CORSMiddleware, allow_origins=["https://example.com"])
if is_guarded("first"):
    app.add_middleware(ASGIMiddleware, guard=get_guard())


@app.api_route("/work", methods=["GET", "POST"])
@app.get("/urgent")
async def view(request: Request) -> PlainTextResponse:
    await request.body()
    return PlainTextResponse(await work_async(request.url.query))


@app.get("/orders", response_model=Order)
def orders(user: Annotated[int, Depends(current_user)]) -> Any:
    """It queues for FastAPI's threads three times: for the dependency, itself and the model."""
    with database:
        time.sleep(2 * HANDLER)
    return {"user": user}


@app.get("/ready")
async def ready() -> int:
    return os.getpid()
