"""Each recipe's own code does what its page says. These tests need no server."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from pyguard import RateLimited
from pyguard.cli import main
from tests.overload.simulation import Call, Prefork, clients, good_rate, poisson, share
from tests.project.recipes import blocks, commands, load
from tests.support.clients import WSGIClient

ANN = "203.0.113.7"
DAY = 86_400


@pytest.fixture
def recipe(clock, state_dir):
    """Loads a page on the fake clock, where the command can find its guard."""
    loaded = []

    def make(page, **options):
        loaded.append(load(page, clock=clock, state_dir=state_dir, **options))
        return loaded[-1]

    yield make
    for module in loaded:
        for guard in module.guards:
            guard.close()


@pytest.fixture
def log_in(recipe):
    def password_is_right(form):
        send.checks += 1
        send.meanwhile()
        return form["password"] == "right"

    def send(password, email="ann@example.com", address=ANN):
        form, peer = {"email": email, "password": password}, {"REMOTE_ADDR": address}
        return app.test_client().post("/login", data=form, environ_base=peer)

    send.checks, send.meanwhile = 0, lambda: None
    app = recipe("login", yours={"password_is_right": password_is_right}).app
    return send


def test_right_passwords_are_never_limited(log_in):
    assert {log_in("right").status_code for _ in range(30)} == {200}


def test_sixth_login_at_one_moment_is_refused_though_all_are_right(log_in):
    statuses = []
    log_in.meanwhile = lambda: statuses.append(log_in("right").status_code)
    statuses.append(log_in("right").status_code)
    assert statuses == [429] + [200] * 5


def test_address_has_five_guesses_and_is_told_only_when_to_return(log_in, clock):
    answers = [log_in("wrong", f"{number}@example.com") for number in range(6)]
    assert [answer.status_code for answer in answers] == [401] * 5 + [429]
    assert (log_in.checks, answers[-1].headers["Retry-After"]) == (5, "12")
    assert not any("RateLimit" in answer.headers for answer in answers)
    clock.advance(12)
    assert [log_in("wrong").status_code for _ in range(2)] == [401, 429]


def test_address_that_keeps_guessing_is_banned_for_fifteen_minutes(log_in, clock):
    for _ in range(5 + 10):
        log_in("wrong")
    clock.advance("14m")
    assert log_in("right").status_code == 429
    assert log_in("right", address="192.0.2.1").status_code == 200
    clock.advance("1m")
    assert log_in("right").status_code == 200


def test_account_has_twenty_guesses_from_all_addresses_and_spellings(log_in):
    for number, email in enumerate(["ann@example.com", " Ann@Example.COM "] * 10):
        assert log_in("wrong", email, f"192.0.2.{number}").status_code == 401
    refusal = log_in("right")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "180")
    assert log_in("right", "bob@example.com").status_code == 200


def test_login_commands_lift_the_ban_and_refill_the_account(log_in):
    for address in ["192.0.2.1", "192.0.2.2", "192.0.2.3", ANN]:
        for _ in range(5 + 10):
            log_in("wrong", address=address)
    for command in commands("login"):
        assert log_in("right").status_code == 429
        assert main(command) == 0
    assert log_in("right").status_code == 200


@pytest.fixture
def api(recipe):
    def find(arguments):
        return "found", int(arguments.get("status", 200))

    def get(path, key="first"):
        return page.app.test_client().get(path, headers={"X-Api-Key": key})

    ann, bob = SimpleNamespace(id=1, plan="free"), SimpleNamespace(id=2, plan="free")
    customers = {"first": ann, "second": ann, "other": bob}
    page = recipe("plans", yours={"find_customer": customers.get, "find": find})
    return SimpleNamespace(get=get, ann=ann, guard=page.guard)


def test_customers_keys_share_a_quota_that_returns_on_the_first(api, clock):
    clock.advance(10 * DAY)  # to 11 January
    assert {api.get("/search", key).status_code for key in ["first", "second"] * 50} == {200}
    refusal = api.get("/search")
    assert (refusal.status_code, int(refusal.headers["Retry-After"])) == (429, 21 * DAY)
    assert api.get("/usage").json == {"remaining": 0, "resets_in": 21 * DAY}
    assert api.get("/usage", "other").json["remaining"] == 100
    clock.advance(21 * DAY)
    assert api.get("/usage").json["remaining"] == 100


def test_new_plan_keeps_the_calls_used_and_a_refund_gives_them_back(api):
    for _ in range(100):
        api.get("/search")
    api.ann.plan = "pro"
    assert api.get("/usage").json["remaining"] == 49_900
    assert api.get("/search").status_code == 200
    api.guard.buckets("plan").refund(api.ann.id, 50, rate="50000/month")
    assert api.get("/usage").json["remaining"] == 49_949


def test_server_errors_and_unknown_keys_use_no_quota(api):
    assert api.get("/search?status=500").status_code == 500
    assert api.get("/search", "invented").status_code == 401
    assert api.get("/search?status=404").status_code == 404
    assert api.get("/usage").json["remaining"] == 99


@pytest.fixture
def llm(recipe):
    """Its model uses as many tokens as the prompt says, fails, or hangs."""

    async def ask_model(prompt, max_tokens):
        page.asked += 1
        if prompt == "...":
            await asyncio.Event().wait()
        return SimpleNamespace(total_tokens=int(prompt))

    page = recipe("llm-tokens", yours={"ask_model": ask_model, "asked": 0})
    return page


@pytest.mark.parametrize("used", [300, 1001, 5000])
def test_customer_pays_for_the_tokens_used(llm, used):
    asyncio.run(llm.complete("acme", str(used)))
    assert llm.tokens.peek("acme").remaining == 20_000 - used


def test_customer_in_debt_is_refused_until_it_is_repaid(llm, clock):
    asyncio.run(llm.complete("acme", "39000"))
    with pytest.raises(RateLimited) as refused:
        asyncio.run(llm.complete("acme", "1"))
    assert refused.value.retry_after == pytest.approx(60)
    assert asyncio.run(llm.complete("globex", "1")).total_tokens == 1
    clock.advance(60)
    assert asyncio.run(llm.complete("acme", "1")).total_tokens == 1


def test_only_calls_that_fit_reach_the_model_and_cancelled_ones_stay_paid(llm):
    async def start_and_cancel():
        calls = [asyncio.create_task(llm.complete("acme", "...")) for _ in range(30)]
        await asyncio.sleep(0)
        for call in calls:
            call.cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    refusals = [each for each in asyncio.run(start_and_cancel()) if isinstance(each, RateLimited)]
    assert (llm.asked, len(refusals), llm.tokens.peek("acme").remaining) == (20, 10, 0)


def test_failed_call_and_one_that_can_never_fit_cost_nothing(llm):
    with pytest.raises(ValueError, match="invalid literal"):
        asyncio.run(llm.complete("acme", "fail"))
    with pytest.raises(RateLimited) as refused:
        asyncio.run(llm.complete("acme", "1", max_tokens=20_001))
    assert (refused.value.retry_after, llm.tokens.peek("acme").remaining) == (None, 20_000)


def tenant(name):
    return {"headers": {"X-Tenant": name}}


@pytest.fixture
def tenants(recipe):
    client = WSGIClient(recipe("noisy-tenant").guard)
    yield client
    client.close()


@pytest.mark.parametrize(("name", "rate"), [("globex", 200), ("acme", 1000)])
def test_tenant_is_held_to_its_own_rate(tenants, name, rate):
    assert tenants.statuses(rate + 1, **tenant(name)) == [200] * rate + [429]
    assert tenants.get(**tenant("quiet")).status == 200
    assert tenants.guard.stats()["top"]["rules"]["tenant"]["heaviest"][0]["key"] == name


def test_tenant_runs_two_reports_at_once(tenants):
    first, _ = [tenants.start("/reports/1", **tenant("globex")).admitted() for _ in range(2)]
    assert tenants.get("/reports/2", **tenant("globex")).status == 429
    assert tenants.get("/reports/2", **tenant("quiet")).status == 200
    first.finish()
    assert tenants.get("/reports/2", **tenant("globex")).status == 200


class BehindGateway(Prefork):
    """Every call comes from one address, and names its client as the tenant."""

    def admit(self, adapter, call):
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": "10.0.0.1"}
        return adapter.admit(environ | {"HTTP_X_TENANT": call.client}, asgi=False)


def test_tenant_within_its_rate_gets_only_the_spare_capacity(recipe, clock):
    """Four workers can serve 80 calls a second."""
    quiet = clients(40)
    calls = [Call(number / 20, name) for number, name in enumerate(quiet)]
    calls += poisson(40, 2, 13, quiet) + poisson(800, 3, 13, ["acme"])
    guards = [recipe("noisy-tenant").guard for _ in range(4)]
    results = [each for each in BehindGateway(clock, guards).run(calls) if each.call.came > 5]
    assert share([each for each in results if each.call.client != "acme"]) >= 0.99
    assert good_rate([each for each in results if each.call.client == "acme"], 5, 13) >= 30
    assert guards[0].stats()["requests"]["refused"] == 0


def test_pushed_rate_slows_one_tenant_until_it_is_cleared(tenants, clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("incident.toml").write_text(*blocks("noisy-tenant", "toml"))
    push, clear = commands("noisy-tenant")
    assert main(push) == 0
    assert tenants.statuses(6, **tenant("globex")) == [200] * 5 + [429]
    assert tenants.statuses(201, **tenant("acme")) == [200] * 201
    assert main(clear) == 0
    assert tenants.statuses(6, **tenant("globex")) == [200] * 6


def through_cdn(address, forged="192.0.2.1"):
    """The client has sent an X-Forwarded-For of its own, which each proxy adds to."""
    forwarded = f"{forged}, {address}, 198.51.100.9"
    headers = {"X-Forwarded-For": forwarded, "CF-Connecting-IP": address}
    return {"peer": "10.0.0.5", "headers": headers}


@pytest.fixture(params=[1, 2], ids=["header", "ranges"])
def shop(request, recipe):
    page = recipe("cdn", count=request.param)
    for earlier in page.guards[:-1]:
        earlier.close()
    return WSGIClient(page.guard)


@pytest.mark.parametrize(("client", "other"), [(ANN, "203.0.113.8"), ("2001:db8::1", "2001:db9::")])
def test_each_client_of_a_cdn_has_one_limit_of_its_own(shop, client, other):
    answers = [shop.get(**through_cdn(client, f"192.0.2.{number}")) for number in range(101)]
    assert [answer.status for answer in answers] == [200] * 100 + [429]
    assert answers[-1].headers["Cache-Control"] == "no-store"
    assert shop.get(**through_cdn(other)).status == 200
    assert shop.statuses(101, "/healthz", peer="10.0.0.5") == [200] * 101


def test_explain_shows_the_client_behind_the_cdn(shop, capsys):
    assert main(*commands("cdn")) == 0
    assert f"ip={ANN} " in capsys.readouterr().out


@pytest.mark.parametrize(("count", "last"), [(1, 200), (2, 429)], ids=["header", "ranges"])
def test_only_ranges_stop_a_client_that_goes_around_the_cdn(recipe, count, last):
    shop = WSGIClient(recipe("cdn", count=count).guard)
    for number in range(101):
        forged = f"192.0.2.{number}"
        headers = {"X-Forwarded-For": f"{forged}, 198.51.100.9, {ANN}", "CF-Connecting-IP": forged}
        status = shop.get(peer="10.0.0.5", headers=headers).status
    assert status == last
