"""What every adapter needs from a guard."""

from collections.abc import MutableMapping
from typing import Any

from pyguard._native.permit import EXCUSED, RAISED, Permit
from pyguard._native.refusals import Refused
from pyguard.answers import Answer, Answers
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard
from pyguard.middleware._lag import descriptor_behind, loop_lag

Raw = MutableMapping[str, Any]  # an environ or a scope


class Front:
    def __init__(self, guard: Guard) -> None:
        if not isinstance(guard, Guard):
            raise ConfigError(f"guard {show(guard)}: must be a pyguard.Guard")
        self.gate = guard._gate
        self._answers = Answers(guard._settings.on_refusal)

    def enter(
        self, raw: Raw, *, asgi: bool, path: str | None = None, receive: object = None
    ) -> Permit:
        """An ASGI framework that has no ``receive`` to give has already read the body with it."""
        request = self.gate.proxies.request(raw, asgi, path)
        if asgi and self.gate.minds_queue_age:
            request._note_wait(descriptor_behind(receive), loop_lag(), receive is None)
        return self.gate.enter(request)

    def answer(self, permit: Permit, refusal: Refused) -> Answer:
        return self._answers.to(permit.request, refusal, permit.headers())

    def answer_from_view(self, raw: Raw, refusal: Refused, *, asgi: bool) -> Answer:
        """For a framework's error handler. The answer passes the adapter again on its way out."""
        excuse(raw)
        return self._answers.to(self.gate.proxies.request(raw, asgi), refusal, ())


def excuse(raw: Raw) -> None:
    """Tell the route's breaker that however this request ends, the route is not to blame."""
    raw[EXCUSED] = True


def note_error(raw: Raw, error: BaseException | None) -> None:
    """Show the route's breaker what is behind a framework's 500, since it may ignore that kind."""
    if isinstance(error, Exception):
        raw[RAISED] = error
