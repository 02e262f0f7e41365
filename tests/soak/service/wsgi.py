import time
from contextlib import ExitStack

from tests.soak.service import HOLD_SECONDS, SAMPLE, WAIT_SECONDS
from tests.soak.service.scan import example, semaphore

app = example.app


@app.post("/upload")
def upload():
    return {}, 200 if example.request.get_data() == SAMPLE else 422


@app.get("/hold/<int:slots>")
def hold(slots):
    with ExitStack() as held:
        for _ in range(slots):
            held.enter_context(semaphore.slot(wait=WAIT_SECONDS))
        start = time.monotonic()
        time.sleep(HOLD_SECONDS)
        return [start, time.monotonic()]
