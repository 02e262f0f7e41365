import os

import redis


def test_redis_files_are_absolute_and_a_blank_one_stays_blank(make_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ca.pem").touch()
    client = redis.Redis("127.0.0.1", ssl=True, ssl_ca_certs="ca.pem", ssl_certfile="")
    options = make_guard(redis=client)._parts.manifest.read()["redis"]["options"]
    assert (options["ssl_ca_certs"], options["ssl_certfile"]) == (os.path.abspath("ca.pem"), "")


def test_redis_socket_is_absolute(make_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guard = make_guard(redis=redis.Redis(unix_socket_path="redis.sock"))
    assert guard._parts.manifest.read()["redis"]["options"]["path"] == os.path.abspath("redis.sock")
