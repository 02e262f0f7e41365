"""A layer inside the guard may change a request's method to one that the request names."""

import time

import flask
import pytest

from pyguard import Overload, Rule
from pyguard.middleware.flask import FlaskGuard
from tests.native.http.routed_site import routed_site
from tests.support.clients import call_wsgi, make_environ

HEADER = "X-HTTP-Method-Override"


def none(**settings):
    return Rule("none", rate="0/hour", **settings)


def to(method):
    return {"headers": {HEADER: method}}


@pytest.mark.parametrize("method", ["POST", "GET"])
@pytest.mark.parametrize(
    "how",
    [
        to("DELETE"),
        to(" delete "),
        {"headers": [(HEADER, "PUT"), (HEADER, "DELETE"), (HEADER, "PATCH")]},
        {"headers": {"X-HTTP-Method": "DELETE"}},
        {"headers": {"X-Method-Override": "DELETE"}},
        {"headers": {"X_Method_Override": "DELETE"}},
        {"target": "/?_method=DELETE"},
        {"target": "/?_=1&_METHOD=DELETE"},
        {"target": "/?&_%6Dethod=DELETE"},
        {"target": "/?a=b&_method=PUT&%5Fmeth%6Fd=de%6Cete+"},
    ],
)
def test_rule_applies_to_the_method_that_a_request_names(serve, method, how):
    assert serve(none(methods="DELETE")).get(method=method, **how).status == 429


@pytest.mark.parametrize(
    "how",
    [{}, to("PUT"), to(""), to("\xff,,"), {"target": "/?method=DELETE&a_method=DELETE&_method"}],
)
def test_rule_does_not_apply_to_others(serve, how):
    assert serve(none(methods="DELETE")).get(method="POST", **how).status == 200


def test_request_gets_the_rules_of_both_methods_once(serve):
    client = serve(Rule("both", methods="POST, DELETE", rate="2/day"))
    assert client.statuses(3, method="POST", **to("DELETE")) == [200, 200, 429]
    assert serve(none(methods="POST")).get(method="POST", **to("GET")).status == 429


def test_when_is_called_for_each_usual_method(serve):
    asked = []
    client = serve(none(when=lambda r: asked.append(r.method) or r.method == "DELETE"))
    assert client.get(method="POST", **to(",".join(f"M{n}" for n in range(99)))).status == 200
    assert client.get(method="POST", **to("DELETE")).status == 429
    assert asked == ["POST", "POST", "DELETE"]


@pytest.mark.parametrize(("method", "named"), [("POST", "DELETE"), ("DELETE", "GET, POST")])
@pytest.mark.parametrize(
    "settings",
    [
        {"rate": lambda r: {"DELETE": "2/day", "POST": "9/day"}.get(r.method)},
        {"rate": "10/day", "cost": lambda r: {"DELETE": 5, "POST": 1}.get(r.method, 0)},
    ],
)
def test_costliest_rate_and_cost_count(serve, settings, method, named):
    client = serve(Rule("by method", **settings))
    assert client.statuses(3, method=method, **to(named)) == [200, 200, 429]


def test_cost_is_called_once_for_each_method(serve):
    seen = []
    client = serve(Rule("a", rate="9/day", cost=lambda request: seen.append(request.method) or 1))
    assert client.get(method="POST", **to("DELETE")).status == 200
    assert seen == ["POST", "DELETE"]


def test_limit_of_a_view_sees_a_method_that_came_from_a_form(make_guard):
    with routed_site(make_guard()) as ask:
        assert [ask("/from-form", method="POST").status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(
    ("method", "named", "status"),
    [("GET", "get", 200), ("GET", "HEAD", 200), ("GET", "DELETE", 429), ("POST", "GET", 429)],
)
def test_exemption_must_hold_for_each_method(serve, method, named, status):
    client = serve(none(), exempt=[lambda request: request.method in ("GET", "HEAD")])
    assert client.get(method=method, **to(named)).status == status


def test_exempt_view_does_not_exempt_its_neighbour(make_guard):
    app = flask.Flask(__name__)
    limits = FlaskGuard(make_guard(none()), app)
    app.get("/", endpoint="read")(limits.exempt(lambda: "read"))
    app.delete("/", endpoint="delete")(lambda: "deleted")
    assert [call_wsgi(app, make_environ(**how)).status for how in ({}, to("DELETE"))] == [200, 429]


def test_naming_a_method_does_not_put_off_shedding(serve):
    patient = Rule("patient", methods="DELETE", max_wait=500, priority="high")
    client = serve(patient, overload=Overload(1, cpu=None, memory=None), trusted_proxies=1)
    old = {"X-Request-Start": f"t={time.time() - 100:.3f}"}
    assert client.get(method="DELETE", headers=old).status == 200
    assert client.get(method="POST", headers=old | {HEADER: "DELETE"}).status == 503
