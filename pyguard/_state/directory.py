"""Where state files live, and what they are called."""

import hashlib
import os
import re
import stat

from pyguard._native.shm.host import LAYOUT
from pyguard._runtime.platform import scratch_directory
from pyguard.config.errors import ConfigError, show

# A state file's name. With the optional suffix, it is the temporary file that will become one.
FILE_NAME = r"[\w-]*\.[0-9a-f]{16}\.v[0-9]+\.pyguard(\.[0-9a-f]{16})?"


def file_name(guard: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", guard)[:40].strip("-") or "guard"
    return f"{readable}.{hashlib.sha256(guard.encode()).hexdigest()[:16]}.v{LAYOUT}.pyguard"


def default_directory() -> str:
    return os.path.join(scratch_directory(), f"pyguard-{os.geteuid()}")


def given_directory(state_dir: str | None) -> str:
    """The directory that the argument or the environment sets; empty if neither does."""
    return state_dir or os.environ.get("PYGUARD_STATE_DIR", "").strip()


def state_directory(given: str) -> str:
    """Make the directory if need be, and check that no other user could replace a file in it.

    Root may be given the directory of the user whom it is about to become.
    """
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
    if status.st_uid != user and (user != 0 or not given or _anyone_could_make(path)):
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


def _anyone_could_make(path: str) -> bool:
    """Whether a component of the path that root does not own is in a world-writable directory."""
    for part in (os.path.abspath(path), os.path.realpath(path)):
        while part != (parent := os.path.dirname(part)):
            if os.lstat(part).st_uid != 0 and os.stat(parent).st_mode & stat.S_IWOTH:
                return True
            part = parent
    return False
