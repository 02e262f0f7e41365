"""What every adapter needs from a guard."""

import sys

from pyguard.middleware._core.adapter import Adapter
from pyguard.middleware._core.apps import guard_from, layers
from pyguard.middleware._core.errors import Raw, excuse, note_error, watch_input

__all__ = ["Front", "Raw", "excuse", "guard_from", "layers", "note_error", "watch_input"]


class Front(Adapter):
    enter = Adapter.admit
    answer = Adapter.refuse


def meet_django(app: object) -> None:
    """Django makes its 500 inside its handler, so a refusal in a view would never get past it."""
    base = sys.modules.get("django.core.handlers.base")
    for layer in layers(app) if base else ():
        if base and isinstance(layer, base.BaseHandler) and layer._exception_middleware is not None:
            from pyguard.middleware.django.answering import process_exception

            if process_exception not in layer._exception_middleware:
                layer._exception_middleware.append(process_exception)
