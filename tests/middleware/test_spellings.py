"""Whatever spelling a framework takes for the same view and key is charged to the same bucket."""

import asyncio

import fastapi
import flask
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyguard import Guard, Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.testing import FakeClock
from tests.middleware.django.django_site import make_site
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope

flask_app = flask.Flask(__name__)
flask_app.url_map.strict_slashes = False
flask_app.add_url_rule("/users/<int:id>", "user", lambda id: str(id))
flask_app.add_url_rule("/query", "query", lambda: flask.request.args.get("k", ""))
flask_app.add_url_rule("/cookie", "cookie", lambda: flask.request.cookies.get("k", ""))

api = fastapi.FastAPI(default_response_class=fastapi.responses.PlainTextResponse)


@api.get("/users/{id}")
async def user(id: int):
    return str(id)


@api.get("/query")
async def query(k: str = ""):
    return k


@api.get("/cookie")
async def cookie(k: str = fastapi.Cookie("")):
    return k


def connect(framework, guard):
    if framework == "fastapi":
        app = ASGIMiddleware(api, guard)
        return lambda request: asyncio.run(call_asgi(app, make_scope(**request)))
    app = WSGIMiddleware(flask_app, guard) if framework == "flask" else make_site(guard)
    return lambda request: call_wsgi(app, make_environ(**request))


def joined(*choices):
    """Each choice lists its spellings between bars."""
    return st.tuples(*[st.sampled_from(choice.split("|")) for choice in choices]).map("".join)


paths = joined("/|/|/|//|/./", "users|%75sers", "/|/|%2F|//", "||0|00|+|%20|0_", "7|%37|%D9%A7")
paths = st.tuples(paths, joined("|||/|%0A|.0|%20|/%0A")).map("".join)
queries = joined("/query?", "||k=1&|k&|&|a=b;", "k|%6B", "=", "7|%37", "||&k=1|&k|&k=|&")
cookies = joined(
    '||k=1;|k;|;|a="b; k=1";|a=";|a=b,', "k| k|\tk|k ", "=", '7| 7 |"7"|"\\067"|"\\7"', "||;k=1|;k"
)
SPELLINGS = {
    "param:id": ({"target": "/users/7"}, paths.map(lambda text: {"target": text})),
    "query:k": ({"target": "/query?k=7"}, queries.map(lambda text: {"target": text})),
    "cookie:k": (
        {"target": "/cookie", "headers": {"Cookie": "k=7"}},
        cookies.map(lambda text: {"target": "/cookie", "headers": {"Cookie": text}}),
    ),
}


@pytest.mark.parametrize("key", SPELLINGS)
@pytest.mark.parametrize("framework", ["flask", "fastapi", "django"])
def test_no_spelling_reaches_the_view_with_a_key_that_is_spent(framework, key):
    plain, spellings = SPELLINGS[key]
    rule = Rule("one", path="/users/<id>" if key == "param:id" else None, rate="1/day", key=key)

    @settings(max_examples=max(200, settings().max_examples))
    @given(spellings)
    def check(spelling):
        with Guard("test", [rule], clock=FakeClock(), max_keys=100) as guard:
            get = connect(framework, guard)
            assert get(plain).body == b"7"
            assert get(spelling).body != b"7"

    check()
