"""Spans under real servers, where requests share connections, threads and loops."""

import http.client
import json
from contextlib import closing

import pytest

from tests.support.servers import serve
from tests.support.waiting import wait_until

RULES = {"/closed": "closed", "/": None, "/limited": "traced-view", "/inside": "sms"}


@pytest.mark.parametrize(
    ("kind", "site"),
    [
        ("gunicorn-gthread", "flask-traced-outside"),
        ("gunicorn-sync", "django-traced-inside"),
        ("uvicorn", "fastapi-wrapped"),
    ],
)
def test_each_request_has_one_server_span_in_its_own_trace(kind, site, tmp_path):
    def server_spans():
        lines = (tmp_path / "spans.jsonl").read_text().split("\n")[:-1]
        spans = [span for span in map(json.loads, lines) if span["kind"] == "SpanKind.SERVER"]
        return sorted(
            (int(span["context"]["trace_id"], 16), span["attributes"].get("pyguard.rule"))
            for span in spans
            if span["parent_id"]
        )

    requests = list(enumerate([*RULES] * 3, 1))
    app = "tests.telemetry.served:app"
    with (
        serve(kind, app, tmp_path, workers=1, ready="/", env={"SITE": site}) as server,
        closing(http.client.HTTPConnection(*server.address, timeout=60)) as connection,
    ):
        for number, path in requests:
            connection.request(
                "GET", path, headers={"traceparent": f"00-{number:032x}-{1:016x}-01"}
            )
            response = connection.getresponse()
            response.read()
            assert response.status == (429 if RULES[path] else 200)
        wait_until(lambda: len(server_spans()) >= len(requests))
        assert server_spans() == [(number, RULES[path]) for number, path in requests]
        assert "Traceback" not in server.log
