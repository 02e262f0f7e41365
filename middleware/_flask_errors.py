"""Gets at a view's errors in Flask, which makes its 500 inside ``wsgi_app``.

It imports no Flask, since ``WSGIMiddleware`` needs it too.
"""

import sys
from collections.abc import Callable
from typing import Any

from pyguard._native.refusals import Refused
from pyguard.middleware._front import note_error

_IS_MET = "pyguard.errors"


def meet_flask(app: Any, handle: Callable[[Refused], Any]) -> bool:
    """False if another layer has the app already. That one is nearer the views, and keeps it."""
    if _IS_MET in app.extensions:
        return False
    app.extensions[_IS_MET] = True
    _note_errors(app)
    _take_refusals(app, handle)
    return True


def _note_errors(app: Any) -> None:
    """Not from a teardown hook, which every request would pay for."""
    make_500 = app.handle_exception

    def handle_exception(*args: Any) -> Any:
        note_error(sys.modules["flask"].request.environ, args[-1])
        return make_500(*args)

    app.handle_exception = handle_exception


def _take_refusals(app: Any, handle: Callable[[Refused], Any]) -> None:
    """Ahead of Flask-RESTful and its like, which make a 500 of any error that they do not know.

    They may be set up later, so this is done again as the first request begins.
    """
    hooks = app.before_request_funcs

    def go_first() -> None:
        handle_other = app.handle_user_exception
        app.handle_user_exception = lambda error: (
            handle(error) if isinstance(error, Refused) else handle_other(error)
        )

    def once() -> None:
        go_first()
        hooks[None] = [hook for hook in hooks[None] if hook is not once]

    go_first()
    hooks[None] = [once, *hooks[None]]
