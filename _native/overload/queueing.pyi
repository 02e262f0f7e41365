from collections.abc import Mapping
from typing import Any

def descriptor_of(environ: Mapping[str, Any]) -> int: ...
