"""Opens a log, plain or gzipped, and reads it in lines of bounded length."""

import gzip
import io
import os
import stat
import sys
import zlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from click import ClickException

from pyguard.config.errors import show

MAX_LINE = 65_536  # bytes, without the line's end

_GZIP = b"\x1f"  # its first byte, since a pipe may have only one to peek at
_OTHER_FORMS = {
    b"BZh": "is compressed with bzip2; pipe it through bzcat",
    b"\xfd7zXZ": "is compressed with xz; pipe it through xzcat",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; pipe it through zstdcat",
    BOM_UTF16_LE: "is UTF-16; save it as UTF-8",
    BOM_UTF16_BE: "is UTF-16; save it as UTF-8",
}


class LogFile:
    """A file, or the standard input for "-". ``size`` is None for a pipe."""

    def __init__(self, path: str, cleanup: ExitStack) -> None:
        self.name = "stdin" if path == "-" else path
        self.damage: str | None = None  # why the lines ended before the file did
        try:
            source = sys.stdin.fileno() if path == "-" else path
            self._raw = cleanup.enter_context(open(source, "rb", closefd=path != "-"))  # noqa: SIM115
            start, found = self._raw.peek(), os.fstat(self._raw.fileno())
        except OSError as error:
            raise ClickException(f"log {show(self.name)}: {error.strerror}") from None
        for magic, advice in _OTHER_FORMS.items():
            if start.startswith(magic):
                raise ClickException(f"log {show(self.name)} {advice}")
        self.size = found.st_size if stat.S_ISREG(found.st_mode) else None
        self._stream: Any = self._raw
        if start.startswith(_GZIP):
            self._stream = cleanup.enter_context(gzip.GzipFile(fileobj=self._raw))

    @property
    def position(self) -> int:
        return 0 if self.size is None else self._raw.tell()

    def lines(self) -> Iterator[bytes]:
        """Yield each line without its end. A long one is cut, but stays over ``MAX_LINE``."""
        read = self._stream.readline
        try:
            while line := read(MAX_LINE + 8):  # with room for a byte order mark and CRLF
                rest = line
                while rest and not rest.endswith(b"\n"):
                    rest = read(io.DEFAULT_BUFFER_SIZE)
                yield line.removeprefix(BOM_UTF8).rstrip(b"\r\n")
        except EOFError:
            self.damage = "its gzip data is cut short"
        except (gzip.BadGzipFile, zlib.error):
            self.damage = "its gzip data is damaged"
