"""Names the upstream of a URL."""

import hashlib
from urllib.parse import urlsplit

from pyguard.config.values import MAX_NAME_BYTES

_PORTS = {"http": 80, "https": 443}


def upstream_name(url: str) -> str | None:
    """Return a name such as ``https://example.com:443``, or ``None`` for an invalid URL."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return None
    if not host or not port:
        return None
    host = f"[{host}]" if ":" in host else host.removesuffix(".")
    name = f"{parts.scheme}://{host}:{port}".encode("ascii", "backslashreplace")
    if len(name) > MAX_NAME_BYTES:
        name = name[: MAX_NAME_BYTES - 17] + b"~" + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode()
