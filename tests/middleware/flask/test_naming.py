"""The guard of a Flask app whose dict of settings has no name."""

import pytest
from flask import Flask

from pyguard import ConfigError
from pyguard.middleware.flask import FlaskGuard

SETTINGS = {"max_keys": 1000, "rules": [{"name": "address", "rate": "1/day"}]}


@pytest.fixture
def start():
    guards = []

    def start(root, app_name="app", **settings):
        """The guard's name, and the status of a request."""
        app = Flask(app_name, root_path=str(root))
        app.config["PYGUARD"] = SETTINGS | settings
        guards.append(FlaskGuard(app=app).guard)
        return guards[-1].name, app.test_client().get("/").status_code

    yield start
    for guard in guards:
        guard.close()


@pytest.mark.parametrize("name", ["app", "wsgi", "__main__", "src.app"])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("/srv/shop", "/srv/blog"),
        ("/srv/service1", "/srv/service2"),
        ("/srv/shop/releases/7", "/srv/blog/releases/7"),
        ("/srv/shop-7/blue", "/srv/blog-7/blue"),
    ],
)
def test_services_with_a_common_name_do_not_share_buckets(start, caplog, name, one, other):
    first, second = start(one, name), start(other, name)
    assert (first[1], second[1]) == (404, 404)
    assert second[0] in caplog.text
    assert [start(other, name), start(one, name)] == [(second[0], 429), (first[0], 429)]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("/srv/shop/releases/9/app", "/srv/shop/releases/10/app"),
        ("/srv/shop-1.9.2", "/srv/shop-1.10.0"),
        ("/srv/shop/20261230120000", "/srv/shop/20261231093000"),
        ("/srv/shop/2026-12-30_12-00", "/srv/shop/2026-12-31_09-30"),
        ("/srv/shop-3b2f57a", "/srv/shop-c53b44e"),
        ("/srv/shop-3b2f57a", "/srv/shop-cdabfee"),
        ("/srv/shop-41", "/srv/shop-42"),
        ("/srv/shop/v9/src", "/srv/shop/v10/src"),
        ("/srv/shop/build_99", "/srv/shop/build_100"),
        ("/srv/shop-2.0.0rc1", "/srv/shop-2.0"),
        ("/srv/shop-v1.2", "/srv/shop-v1.2-14-g3b2f57a"),
        ("/srv/shop/2026-12-30T12:00:00Z", "/srv/shop/2026-12-31T09:30:00Z"),
        ("/srv/shop/blue", "/srv/shop/green"),
        ("/opt/shop/lib/python3.11/site-packages", "/opt/shop/lib/python3.12/site-packages"),
        ("/nix/store/0c7k1zq9xw-shop-1.0/lib", "/nix/store/yh3m5vd2sp-shop-1.1/lib"),
        ("/srv/1b4e28ba-2fa1-41d2-883f-0016d3cca427", "/srv/6fa459ea-ee8a-4ca4-894e-db77e160355e"),
    ],
)
def test_service_keeps_its_buckets_in_the_directory_of_its_next_deploy(start, old, new, is_first):
    if not is_first:
        start("/srv/blog")
    name, _ = start(old)
    assert start(new) == (name, 429)


def test_service_behind_a_link_keeps_its_buckets_when_the_link_moves(start, tmp_path):
    current = tmp_path / "current"
    for colour, status in (("red", 404), ("black", 429)):
        (tmp_path / colour).mkdir()
        current.unlink(missing_ok=True)
        current.symlink_to(colour)
        assert start(current) == ("app", status)


def test_service_keeps_what_the_last_release_stored(start, released):
    released.run(f"""
        from flask import Flask
        from pyguard.middleware.flask import FlaskGuard

        app = Flask("app", root_path="/srv/shop")
        app.config["PYGUARD"] = {SETTINGS!r}
        FlaskGuard(app=app)
    """)
    assert released.eval("app.test_client().get('/').status_code") == 404
    assert start("/srv/shop") == ("app", 429)


@pytest.mark.parametrize(("app_name", "given"), [("reports", {}), ("app", {"name": "app"})])
def test_name_that_somebody_chose_is_shared_from_any_directory(start, app_name, given):
    assert start("/srv/one", app_name, **given) == (app_name, 404)
    assert start("/srv/other", app_name, **given) == (app_name, 429)


@pytest.mark.parametrize("from_environment", [False, True])
@pytest.mark.parametrize("store", ["redis", "zookeeper"])
def test_common_name_in_a_fleet_fails_at_start_up(
    start, monkeypatch, tmp_path, store, from_environment
):
    address = f"unix://{tmp_path}/none" if store == "redis" else "localhost:0"
    if from_environment:
        monkeypatch.setenv(f"PYGUARD_{store.upper()}", address)
        assert start("/srv/shop", **{store: None}) == ("app", 404)
    with pytest.raises(ConfigError, match=f'needs a "name".*{store}'):
        start("/srv/shop", **({} if from_environment else {store: address}))


@pytest.mark.parametrize("from_environment", [False, True])
def test_guard_that_is_off_always_starts_and_owns_no_name(
    start, monkeypatch, tmp_path, from_environment
):
    off = {} if from_environment else {"enabled": False}
    with monkeypatch.context() as patch:
        patch.setenv("PYGUARD_ENABLED", "off" if from_environment else "on")
        assert start("/srv/blog", redis=f"unix://{tmp_path}/none", **off) == ("app", 404)
        assert start("/srv/blog", **off) == ("app", 404)
    assert start("/srv/shop") == ("app", 404)
