"""A route is compared with a pattern as the gate would compare each of the route's paths."""

import itertools
import re

from hypothesis import given
from hypothesis import strategies as st

from pyguard import Guard, Rule
from pyguard.config.patterns import parse_pattern
from pyguard.middleware import WSGIMiddleware
from pyguard.middleware._core.path_templates import is_within, matched_parts
from pyguard.testing import FakeClock
from tests.support.clients import call_wsgi, make_environ

WORDS = ["a", "b", "a.json", "a.css"]
VALUES = {
    "{x}": [*WORDS, "other"],
    "{rest:path}": [
        "/".join(each)
        for size in (1, 2, 3)
        for each in itertools.product([*WORDS, "other"], repeat=size)
    ],
}


def paths(words, ends):
    parts = st.tuples(st.lists(st.sampled_from(words), max_size=2), st.sampled_from(ends))
    return parts.map(lambda it: "".join(f"/{word}" for word in it[0]) + it[1] or "/")


TEMPLATES = paths([*WORDS, "{x}"], ["", "/", "/{rest:path}"])
PATTERNS = paths([*WORDS, "<>"], ["", "/", "/*"]).map(
    lambda text: re.sub("<>", lambda found: f"<p{found.start()}>", text)
)


def ok(environ, start_response):
    start_response("200 OK", [])
    return []


def statuses(template, *rules, **settings):
    choices = [VALUES.get(segment, [segment]) for segment in template.split("/")]
    with Guard("paths", rules, max_keys=10, clock=FakeClock(), **settings) as guard:
        app = WSGIMiddleware(ok, guard)
        every = ("/".join(each) for each in itertools.product(*choices))
        return {call_wsgi(app, make_environ(path)).status for path in every}


@given(TEMPLATES, PATTERNS)
def test_route_is_matched_if_any_of_its_paths_is_refused(template, pattern):
    is_refused = 429 in statuses(template, Rule("rule", path=pattern, rate="0/day"))
    assert any(matched_parts(template, parse_pattern(pattern))) == is_refused


@given(TEMPLATES, PATTERNS)
def test_route_is_exempt_if_all_of_its_paths_are(template, pattern):
    is_exempt = 429 not in statuses(template, Rule("rule", rate="0/day"), exempt=pattern)
    assert is_within(template, parse_pattern(pattern, strict=True)) == is_exempt


def test_format_placeholders_of_rest_framework_are_suffixes():
    for template in "/users.{format}", "/users{format}":
        assert list(matched_parts(template, parse_pattern("/users"))) == [template]
