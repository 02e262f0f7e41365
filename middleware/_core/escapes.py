"""Tells a refusal that escaped a view from one that the app caught, under any framework.

Both leave a note on the request. The traceback of a caught exception begins at the frame that
caught it. So a refusal escaped if that frame is the framework's, and the framework is the package
that is now making the response.
"""

import inspect
import sys
from collections.abc import Sequence
from traceback import walk_stack, walk_tb
from types import FrameType

from pyguard._native.base.refusals import Refused
from pyguard.middleware._core.errors import refusal_in

_RESPONSE_LIBRARIES = ("werkzeug", "webob")  # they send what a framework has made
_BUILT_ON = {"django": {"adrf", "ninja", "rest_framework"}}  # they catch, and Django responds
# These count even where the stack does not show them: compiled, or behind a layer that buffers.
_KNOWN = {"bottle", "falcon", "litestar", "quart"}
_REFUSALS = {"BreakerOpen", "Overloaded", "RateLimited", "Refused"}


def escaped_refusal(errors: Sequence[BaseException], package: str | None = None) -> Refused | None:
    """The framework's ``package`` is by default the one that has called the adapter back."""
    package = package or _responding_package()
    framework = {package, *_BUILT_ON.get(package, ())}
    for error in reversed(errors):
        if _is_caught_by(framework, error):  # the latest may be a bug in a handler of refusals
            return refusal_in(error)
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _responding_package() -> str:
    for frame, _ in walk_stack(sys._getframe()):
        package = _package(frame)
        if package not in ("pyguard", *_RESPONSE_LIBRARIES) and not _passes_on(frame):
            return package
    return ""


def _passes_on(frame: FrameType) -> bool:
    """Whether this is a middleware's stand-in for ``start_response`` or ``send``."""
    names, more, _, values = inspect.getargvalues(frame)
    for value in [*map(values.get, names), *(values.get(more or "") or ())]:
        if isinstance(value, str) and value[:3].isdigit() and value[3:4] == " ":
            return True
        if isinstance(value, dict) and ".response." in str(value.get("type")):
            return True
    return False


def _is_caught_by(framework: set[str], error: BaseException) -> bool:
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    catcher = _package(frames[0]) if frames else None
    if catcher not in framework:
        return catcher in _KNOWN
    # An app with no framework makes its own responses. Unlike a framework it may know of
    # refusals, and they reach it through no code but its own.
    others = {*map(_package, frames)} - framework - {"pyguard"} - sys.stdlib_module_names
    return bool(others) and _REFUSALS.isdisjoint(frames[0].f_code.co_names)
