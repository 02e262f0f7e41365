"""Plans, jobs and the login, which the Flask app and the Django app serve alike."""

import pytest

from examples.scan_service.demo import await_jobs, log_in, submit_job
from examples.scan_service.servers import gunicorn
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", params=["app", "django_app"])
def servers(request, tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("accounts"))
    with gunicorn("engine", "--threads=16", scratch=scratch) as engine:
        settings = {"ENGINE": engine.address, "PYGUARD_STATE_DIR": scratch}
        with gunicorn(request.param, "--workers=2", scratch=scratch, **settings) as api:
            yield api, engine


def left(api, key):
    return api.ask("GET", "/usage", key=key).body["left"]


def test_plan_is_used_up_by_jobs_that_get_their_verdicts(servers):
    api, engine = servers
    assert left(api, "ann-key") == 3
    jobs = [submit_job(api, "ann-key") for _ in range(4)]
    assert ([job.status for job in jobs], left(api, "ann-key")) == ([202, 202, 202, 429], 0)
    await_jobs(api, engine, jobs)
    assert engine.ask("GET", "/counts").body["most_scans"] <= 2


def test_job_beyond_the_backlog_is_refused_for_free_until_a_place_comes_back(servers):
    api, engine = servers
    engine.ask("PUT", "/mode/hang")
    statuses = [submit_job(api, "bob-key").status for _ in range(5)]
    engine.ask("PUT", "/mode/fail")  # a job that fails gives its place back too
    assert statuses == [202] * 4 + [503]
    wait_until(lambda: left(api, "bob-key") == 996)
    wait_until(lambda: not api.ask("GET", "/stats").body["semaphores"]["backlog"]["in_use"])
    engine.ask("PUT", "/mode/work")


@pytest.mark.parametrize("key", ["", "unknown", "\xff\xfe", "ann-key,bob-key", "k" * 4000])
def test_missing_or_unknown_key_is_a_401(servers, key):
    api, _ = servers
    assert [submit_job(api, key).status, api.ask("GET", "/usage", key=key).status] == [401, 401]


def test_only_wrong_passwords_count_and_persistence_is_banned(servers):
    api, _ = servers
    assert [log_in(api, "ann", "ann-password").body for _ in range(6)] == [
        {"api_key": "ann-key"}
    ] * 6
    wrong = [b"", b"name=ann", b"name=eve&password=", b"name=ann&password=%ff%00\xc3\xa9", b"=&&="]
    replies = [api.ask("POST", "/login", body) for body in wrong + wrong[:4]]
    assert [reply.status for reply in replies] == [401] * 5 + [429] * 4
    assert int(replies[-1].headers["Retry-After"]) > 80_000
    assert not any("login" in str(reply.headers) for reply in replies)
