"""The ways to set up a service, and how a run chooses among them."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from .apps.common import WORKERS

WSGI_SERVERS = "sync", "gthread", "gevent", "uwsgi", "waitress", "granian-wsgi"
ASGI_SERVERS = "uvicorn", "hypercorn", "granian-asgi", "daphne"
SERVERS = WSGI_SERVERS + ASGI_SERVERS
LOOPS = "gevent", *ASGI_SERVERS
SAMPLE_SIZE = 12
# How many of a sample have each option, at least.
_LEAST = dict.fromkeys(("tcp", "unix", "first", "last", "local", "redis"), 5)
_LEAST |= dict.fromkeys(("flask", "django-wsgi", "django-asgi", "fastapi", "loop", "pool"), 2)


class Setup(NamedTuple):
    server: str
    transport: str = "tcp"  # or "unix", or "tls"
    framework: str = "flask"
    place: str = "first"  # or "last": the guard's, among the middleware
    store: str = "local"  # or "redis": a rule for each address is kept there
    handler: str = "worker"  # what it holds: a worker or thread, the "loop", or one of a "pool"

    def __str__(self) -> str:
        return ",".join(self)

    @property
    def at_once(self) -> int:
        return 1 if self.handler == "loop" else WORKERS

    @property
    def words(self) -> set[str]:
        """What a filter may call it: "django-asgi" is also "django" and "asgi"."""
        interface = "asgi" if self.server in ASGI_SERVERS else "wsgi"
        return {*self, *(word.partition("-")[0] for word in self), interface}


SYNC, THREADS = Setup("sync"), Setup("gthread")
POOL = Setup("uvicorn", framework="fastapi", handler="pool")
LOOP = POOL._replace(handler="loop")

EVERY = [
    Setup(server, *rest)
    for server in SERVERS
    for rest in product(
        ("tcp", "unix"),
        ("fastapi", "django-asgi") if server in ASGI_SERVERS else ("flask", "django-wsgi"),
        ("first", "last"),
        ("local", "redis"),
        ("loop", "pool") if server in LOOPS else ("worker",),
    )
]


def words_of(setups: Iterable[Setup]) -> set[str]:
    return {word for setup in setups for word in setup.words}


def sample(seed: int) -> list[Setup]:
    """Twelve set-ups that have every server, and each other option about as often as the rest."""
    rng = random.Random(seed)
    by_server = [[each for each in EVERY if each.server == name] for name in SERVERS]
    while True:
        chosen = {*map(rng.choice, by_server), *rng.sample(EVERY, SAMPLE_SIZE - len(SERVERS))}
        counts = Counter(word for setup in chosen for word in setup)
        if len(chosen) == SAMPLE_SIZE and all(counts[word] >= n for word, n in _LEAST.items()):
            return [each for each in EVERY if each in chosen]


def matches(setup: Setup, filters: Sequence[set[str]]) -> bool:
    """Whether it has all the words of any one filter. With no filter, all match."""
    return not filters or any(words <= setup.words for words in filters)
