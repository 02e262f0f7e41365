import asyncio

from fastapi import Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse, StreamingResponse

from pyguard.middleware import ASGIMiddleware
from pyguard.middleware.fastapi import limit
from tests.middleware.conformance.service import LOGIN, REPORT, guard, is_released, quota

app = FastAPI(default_response_class=PlainTextResponse)
app.add_middleware(ASGIMiddleware, guard=guard)


def current_user(request: Request):
    return request.headers.get("User")


@app.get("/healthz")
@app.api_route("/open/{rest:path}", methods=["GET", "HEAD", "POST"])
async def anything():
    return "ok"


@app.post("/login", dependencies=[Depends(limit(guard, **LOGIN))])
def login(request: Request):
    return PlainTextResponse("", 200 if current_user(request) else 401)


@app.api_route(
    "/report",
    methods=["GET", "POST"],
    dependencies=[Depends(limit(guard, user=current_user, **REPORT))],
)
async def report():
    return "ok"


@app.get("/stream", dependencies=[Depends(limit(guard, concurrency=1))])
async def stream():
    async def chunks():
        yield b"first"
        while not is_released():
            await asyncio.sleep(0.005)
        yield b"last"

    return StreamingResponse(chunks())


@app.get("/refuse")
def refuse():
    quota.acquire(wait=0)


@app.get("/fail")
async def fail():
    raise KeyError
