import pytest

from tests.support.clients import ASGIClient, WSGIClient


@pytest.fixture(params=[WSGIClient, ASGIClient], ids=["wsgi", "asgi"])
def serve(request, make_guard):
    """Takes what ``make_guard`` takes, and returns a client of the guarded app."""
    clients = []

    def make(*rules, **options):
        clients.append(request.param(make_guard(*rules, **options)))
        return clients[-1]

    yield make
    for client in clients:
        client.close()
