"""Tells a refusal that escaped a view from one that the app caught, under any framework.

Both are in the request's refusal log. The traceback of a caught exception begins at the frame that
caught it. So a refusal escaped if that frame belongs to the framework, which is taken to be the
package that is sending the response.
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
# Frameworks that count even if the stack hides them: compiled, or behind buffering middleware.
_KNOWN = {"bottle", "falcon", "flask", "litestar", "quart"}
_REFUSALS = {"Blocked", "BreakerOpen", "Overloaded", "RateLimited", "Refused"}


def escaped_refusal(errors: Sequence[BaseException], package: str | None = None) -> Refused | None:
    """The refusal that the framework caught. Its ``package`` defaults to the adapter's caller."""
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
        if package not in ("pyguard", *_RESPONSE_LIBRARIES) and not _is_send_wrapper(frame):
            return package
    return ""


def _is_send_wrapper(frame: FrameType) -> bool:
    """Whether this frame is a middleware's wrapper of ``start_response`` or ``send``."""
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
    # An app with no framework also sends its own responses. It differs from a framework in that it
    # may name a refusal class, or the traceback holds no other package's code.
    others = {*map(_package, frames)} - framework - {"pyguard"} - sys.stdlib_module_names
    return bool(others) and _REFUSALS.isdisjoint(frames[0].f_code.co_names)
