"""The compiled core: every decision, made in memory that the workers of a host share.

Its modules are linked into one library. A request passes through twenty of them just after the app
has filled the processor's caches, and twenty libraries made that up to a fifth slower.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_file_location

if (_library := find_spec(f"{__name__}.core")) is None:
    raise ModuleNotFoundError(f"{__name__}.core is not built")
_PATH = _library.origin


class _CoreFinder:
    """Finds a compiled module in the library, where its entry point has its name's last word."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, _PATH) if name.startswith(f"{__name__}.") else None


sys.meta_path.append(_CoreFinder)
