"""Programs with different rules that share a guard's name, as a web app and its jobs do."""

from pyguard import Rule
from tests.support.released import ReleasedWorker

LOGIN = Rule("login", path="/login", rate="1/day")


def rule_names(cli):
    return sorted(rule["name"] for rule in cli("rules", "show", "--json").json["rules"])


def test_program_without_rules_does_not_hide_the_web_apps(cli, make_client, make_guard, workers):
    client = make_client(LOGIN, exempt=["/healthz"])
    workers.hold(make_guard)
    assert [client.get("/login", peer="203.0.113.7").status for _ in range(2)] == [200, 429]
    assert "exempt" in cli("explain", "GET", "/healthz").out
    assert cli("reset", "login", "203.0.113.7").status == 0
    assert client.get("/login", peer="203.0.113.7").status == 200


def test_command_knows_the_rules_of_those_that_run(cli, make_guard, workers):
    web = workers.hold(lambda: make_guard(LOGIN))
    admin = workers.hold(lambda: make_guard(Rule("admin", rate="1/s")))
    workers.run(lambda: bool(make_guard(Rule("job", rate="1/s"))))
    assert rule_names(cli) == ["admin", "login"]
    admin.kill()
    assert rule_names(cli) == ["login"]
    web.kill()
    assert cli("rules", "show", "--stopped").row("job")


def test_rules_that_conflict_leave_those_of_the_newest_program(cli, make_guard, workers):
    workers.hold(lambda: make_guard(LOGIN))
    workers.hold(lambda: make_guard(Rule("LOGIN", rate="1/s")))
    assert rule_names(cli) == ["LOGIN"]


def test_rules_of_a_released_worker_that_started_last_are_known(cli, make_guard):
    make_guard()
    with ReleasedWorker() as old:
        old.run("guard = Guard('test', [Rule('old', rate='1/s')], max_keys=1000)")
        assert rule_names(cli) == ["old"]
