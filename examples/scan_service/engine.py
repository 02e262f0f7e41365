"""A toy scan engine that can be told to fail or hang. Run it as one process with many threads."""

import hashlib
import threading
import time
from collections import Counter

from flask import Flask, abort, request

SIGNATURE = b"pretend malware"
SCAN_SECONDS = 1.5  # stands in for unpacking and emulating the sample

app = Flask(__name__)
verdicts = {hashlib.sha256(SIGNATURE).hexdigest(): "malicious"}
mode = "work"
counts: Counter[str] = Counter()
changed = threading.Condition()


def begin_call() -> None:
    with changed:
        counts["calls"] += 1
        changed.wait_for(lambda: mode != "hang")
        if mode == "fail":
            abort(500)


@app.get("/hashes/<digest>")
def look_up(digest: str):
    begin_call()
    return {"verdict": verdicts.get(digest, "unknown")}


@app.post("/scan")
def scan():
    sample = request.get_data()
    begin_call()
    with changed:
        counts["scans"] += 1
        counts["most_scans"] = max(counts["most_scans"], counts["scans"])
    time.sleep(SCAN_SECONDS)
    with changed:
        counts["scans"] -= 1
    verdict = "malicious" if SIGNATURE in sample else "clean"
    verdicts[hashlib.sha256(sample).hexdigest()] = verdict
    return {"verdict": verdict}


@app.put("/mode/<any(work, fail, hang):new>")
def set_mode(new: str):
    global mode
    with changed:
        mode = new
        changed.notify_all()
    return {"mode": new}


@app.get("/counts")
def get_counts():
    with changed:
        return {"calls": counts["calls"], "most_scans": counts["most_scans"]}
