"""Where state files live, and what they are called."""

import os
import re
import stat

from pyguard._native.host import LAYOUT
from pyguard.config.errors import ConfigError, show
from pyguard.platform import scratch_directory

# A guard's file; with the last part, one that is still being made.
FILE_NAME = r"[\w-]*\.[0-9a-f]{16}\.v[0-9]+\.pyguard(\.[0-9a-f]{16})?"


def file_name(guard: str) -> str:
    import hashlib

    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", guard)[:40].strip("-") or "guard"
    return f"{readable}.{hashlib.sha256(guard.encode()).hexdigest()[:16]}.v{LAYOUT}.pyguard"


def default_directory() -> str:
    return os.path.join(scratch_directory(), f"pyguard-{os.geteuid()}")


def state_directory(given: str | None) -> str:
    """The directory to use, made if need be. Nobody else may be able to swap a file in it."""
    given = given or os.environ.get("PYGUARD_STATE_DIR", "").strip()
    user = os.geteuid()
    path = os.path.expanduser(given) or default_directory()
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{show(path)} is not a directory") from None
    # Anyone can leave a link at the default path.
    status = os.stat(path) if given else os.lstat(path)
    if given and status.st_mode & stat.S_ISVTX and status.st_uid in (0, user):
        return path  # such as /tmp: only a file's owner can replace it
    if status.st_uid != user:
        problem = f"belongs to another user (uid {status.st_uid})"
    elif not stat.S_ISDIR(status.st_mode):
        problem = "is a link"
    elif status.st_mode & stat.S_IWOTH:
        problem = "can be written by every user"
    else:
        return path
    raise ConfigError(
        f"state directory {show(path)} {problem}; set state_dir or PYGUARD_STATE_DIR to a "
        f"directory of this user's own (uid {user}), or to a new one inside it"
    )
