"""Lists a FastAPI app's endpoints, to add refusals to its OpenAPI document."""

from collections.abc import Iterator
from typing import Any

from pyguard.guard import Guard
from pyguard.middleware._core.openapi import Endpoint, Json, add_refusals
from pyguard.middleware._frameworks.starlette_errors import statuses_with_handlers
from pyguard.middleware._frameworks.starlette_routes import limits_for, walk_routes


def extend_documents(root: Any, guard: Guard) -> None:
    """Wrap ``openapi`` of the app, and of each app that is mounted in it."""
    mounted = {id(app): app for app, _, _ in walk_routes(root) if hasattr(app, "openapi")}
    for app in (root, *mounted.values()):
        app.openapi = _Extended(root, app, guard)


class _Extended:
    """An app's ``openapi`` method. FastAPI returns one document until its routes change."""

    def __init__(self, root: Any, app: Any, guard: Guard) -> None:
        self._root, self._app, self._guard = root, app, guard
        self._make = app.openapi
        self._latest: Json | None = None

    def __call__(self) -> Json:
        document: Json = self._make()
        if document is not self._latest:
            own_bodies = statuses_with_handlers([self._app, self._root])
            add_refusals(document, self._guard, self._endpoints(), own_bodies)
            self._latest = document
        return document

    def _endpoints(self) -> Iterator[Endpoint]:
        for app, address, route in walk_routes(self._root):
            if (app or self._root) is self._app:
                path = "/" + address.partition("/")[2]  # without its methods, or a host's name
                for method in getattr(route, "methods", None) or ():
                    rules = [limit.checked_rule for limit in limits_for(route, method)]
                    yield Endpoint(route.path_format, path, method, rules)
