import json
from functools import partial
from typing import NamedTuple

import pytest

from pyguard.cli import main
from tests.support.clients import WSGIClient


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.out)

    @property
    def failure(self):
        assert self.status != 0
        assert self.err.startswith("pyguard: ")
        assert self.err.count("\n") == 1
        return self.err

    def row(self, first):
        """The words of the line that starts with this one."""
        return next(
            words for line in self.out.splitlines() if (words := line.split())[:1] == [first]
        )


@pytest.fixture
def cli(capsys):
    def run(*words):
        return Result(main([str(word) for word in words]), *capsys.readouterr())

    return run


@pytest.fixture
def make_guard(make_guard):
    """On the real clock and in the state directory, where the command looks."""
    return partial(make_guard, clock=None)


@pytest.fixture
def make_client(make_guard):
    made = []

    def make(*rules, **options):
        made.append(WSGIClient(make_guard(*rules, **options)))
        return made[-1]

    yield make
    for client in made:
        client.close()
