import json

from tests.support.servers import read_answer, serve

SCAN = "/scan/realtime?sha256=" + "0" * 64


def test_devices_are_limited_and_a_failing_engine_opens_the_breaker(tmp_path):
    def start(module, **options):
        (tmp_path / module).mkdir()
        app = f"examples.scan_service.{module}:app"
        return serve("gunicorn-sync", app, tmp_path / module, workers=1, **options)

    def scans(count, device):
        return [api.get(SCAN, {"X-Device-Id": device}).status for _ in range(count)]

    with (
        start("engine") as engine,
        start("django_app", env={"ENGINE": "{}:{}".format(*engine.address)}) as api,
    ):
        full = read_answer(api.send("/scan/full", {"X-Device-Id": "a"}, method="POST", body=b"x"))
        assert (full.status, "verdict" in json.loads(full.body)) == (200, True)
        assert scans(20, "a") == [200] * 19 + [429]
        read_answer(engine.send("/mode/fail", method="PUT"))
        found = scans(20, "b") + scans(20, "c")
        assert (found[0], set(found)) == (502, {502, 503})
        assert json.loads(api.get("/stats").body)["breakers"]["engine"]["refused"] > 0
