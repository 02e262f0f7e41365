"""Turns a log's lines into requests, and counts the lines that are not."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyguard.cli.replay.files import MAX_LINE, LogFile
from pyguard.cli.replay.formats import Fields, Parser
from pyguard.cli.replay.times import parse_time

Environ = dict[str, Any]
# The time, the log's place among the arguments, the line's number, its length, and the request.
# The first three are its place in the replay, and no two entries share them.
Entry = tuple[int, int, int, int, Environ]

_ORIGIN = re.compile("(?i)https?://[^/?]*/?")
_SHOWN_BYTES = 200


class Unreadable(NamedTuple):
    number: int
    reason: str
    text: str


def _method_and_target(fields: Fields) -> tuple[str, str]:
    method, target = fields.get("method", ""), fields.get("path", "")
    if " " in (request := fields.get("request", "")):
        method, _, target = request.partition(" ")
        target = (target.rpartition(" HTTP/")[0] or target).strip(" ")
        fields["method"] = method
    if not target.startswith("/") and target != "*":
        if not (origin := _ORIGIN.match(target)):
            raise ValueError("it has no request's path")
        target = "/" + target[origin.end() :]
    return method, target


def _peer(client: str) -> str:
    """uvicorn adds the port to an IPv6 address with no brackets. The gate reads the other forms."""
    return client[:-6] if client[-6:-5] == ":" and client[-5:].isdigit() else client


class Log:
    """``fields`` has those that any line so far has had a place for.

    ``headers`` maps the field of each header that is wanted to its key in an environ.
    """

    def __init__(self, file: LogFile, parser: Parser, headers: Mapping[str, str]) -> None:
        self.file, self._parser, self._headers = file, parser, list(headers.items())
        self.fields: set[str] = set()
        self.lines = self.unreadable = 0
        self.first_unreadable: Unreadable | None = None

    def entries(self, place: int) -> Iterator[Entry]:
        for number, line in enumerate(self.file.lines(), 1):
            if not line or line.isspace():
                continue
            self.lines += 1
            try:
                if len(line) > MAX_LINE:
                    raise ValueError(f"it is over {MAX_LINE:,} bytes long")
                fields = self._parser.parse(line)
                if "time" not in fields:
                    raise ValueError("it has no time")
                time, environ = parse_time(fields["time"]), self._environ(fields)
            except ValueError as error:
                self.unreadable += 1
                if self.first_unreadable is None:
                    text = line[:_SHOWN_BYTES].decode(errors="backslashreplace")
                    self.first_unreadable = Unreadable(number, str(error), text)
            else:
                self.fields.update(fields)
                yield time, place, number, len(line), environ

    def _environ(self, fields: Fields) -> Environ:
        method, target = _method_and_target(fields)
        path, has_query, query = target.partition("?")
        if has_query:
            fields["query"] = query
        environ = {
            "REQUEST_METHOD": method,
            "PATH_INFO": unquote(path, "latin-1") if "%" in path else path,
            "QUERY_STRING": fields.get("query", "").removeprefix("?"),
            "REMOTE_ADDR": _peer(fields.get("client", "")),
        }
        for field, key in self._headers:
            if value := fields.get(field):
                environ[key] = value
        return environ
