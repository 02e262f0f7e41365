"""Finds a request's fields in a line of the common or combined format, or of JSON.

A field is named as in ``--field``. Its value is the request's bytes as latin-1, as under WSGI. A
field that the line has no place for is absent, and one that the request lacked is empty.
"""

import csv
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

Fields = dict[str, str]

FORWARDED_FOR = "header:x-forwarded-for"

# What JSON logs call each field, best first. Case and punctuation are ignored.
JSON_NAMES = {
    "time": "msec time_iso8601 time_local start_time StartUTC EdgeStartTimestamp timestamp time ts"
    " asctime",
    "client": "remote_addr remote_ip request.remote_ip httpRequest.remoteIp ClientHost client_ip"
    " client_addr downstream_remote_address client ip",
    "request": "request request_line",
    "method": "request_method method request.method http_method httpRequest.requestMethod"
    " ClientRequestMethod",
    "path": "request_uri request.uri httpRequest.requestUrl ClientRequestURI RequestPath url uri"
    " path",
    "query": "query_string args query",
}
_HEADER_PREFIXES = ("http_", "request.headers.", "headers.", "request_", "")
_REDACTED = "REDACTED"  # what Caddy logs in place of a credential
_MAX_NAME = 200  # characters, with those of the objects around it
_MAX_NAMES_SEEN = 4096

_ESCAPE = re.compile(r"\\(x[0-9A-Fa-f]{2}|[bnrtv])")
_CONTROLS = dict(zip("bnrtv", "\b\n\r\t\v", strict=True))
_JSON_ESCAPE = re.compile(r"\\(?:\\|x([0-9A-Fa-f]{2}))")
_ADDRESS = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|(?:\w*:){2,7}[\w.]*"
_HOP = re.compile(rf"({_ADDRESS})|\[?(?:{_ADDRESS})\]?(?::[0-9]+)?")  # bare, or with a port
_FIRST_COLUMN = 5  # the request's, after the address, the identity, the user and the time
_COLUMNS = {"request": 5, "header:referer": 8, "header:user-agent": 9}
_NOT_A_LOG = "it is not in the common or combined format, nor a JSON object on one line"


def header_field(name: str) -> str:
    return f"header:{name.lower().replace('_', '-')}"


def _unescaped(found: re.Match[str]) -> str:
    return _CONTROLS.get(found[1]) or chr(int(found[1][1:], 16))


def _split(text: str) -> list[str]:
    return next(csv.reader((text,), delimiter=" ", strict=True))


def _columns(text: str) -> list[str]:
    """nginx writes a quote as \\x22, and Apache and gunicorn as \\"."""
    if "\\" not in text:
        return _split(text)
    try:
        columns = _split(text.replace("\\\\", r"\x5c").replace(r"\"", r"\x22"))
    except csv.Error:  # gunicorn does not escape a backslash, so one may end a column
        columns = _split(re.sub(r'\\(?="(?: "|$))', r"\\x5c", text).replace(r"\"", r"\x22"))
    return [_ESCAPE.sub(_unescaped, column) for column in columns]


def _as_json_escape(found: re.Match[str]) -> str:
    """Without ``escape=json``, nginx writes a byte as \\xHH in JSON too."""
    if found[1] is None:
        return found[0]
    return (r"\u00" if found[1] < "8" else r"\udc") + found[1]  # as surrogateescape has it


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _as_sent(value: object) -> str:
    if type(value) is list:  # a header's lines
        value = ",".join(map(str, value))
    text = "" if value is None else str(value)
    return text.encode(errors="surrogateescape").decode("latin-1")


class Parser:
    """Reads one log's lines for the given headers, and the fields that every request has.

    ``places`` gives a field's column in a text line, or its name in a JSON line.
    """

    def __init__(self, headers: Collection[str], places: Mapping[str, str]) -> None:
        self._guesses_hops, self._has_had_hops = FORWARDED_FOR not in places, False
        columns = _COLUMNS | {field: int(at) for field, at in places.items() if at.isdecimal()}
        self._columns = [
            (field, column - _FIRST_COLUMN)
            for field, column in columns.items()
            if (field in headers or field in JSON_NAMES) and column >= _FIRST_COLUMN
        ]
        names = {field: its.split() for field, its in JSON_NAMES.items()}
        for field in headers:
            names[field] = [each + field.removeprefix("header:") for each in _HEADER_PREFIXES]
        names |= {field: [at] for field, at in places.items() if field in names}
        self._meanings: dict[str, list[tuple[str, int]]] = {}  # fields, with the name's rank
        for field, its in names.items():
            for rank, name in enumerate(its):
                self._meanings.setdefault(_plain(name), []).append((field, rank))
        self._seen: dict[str, list[tuple[str, int]]] = {}  # the same, by names as they are spelled
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def parse(self, line: bytes) -> Fields:
        """Raises ``ValueError`` with the reason, which never quotes the line."""
        line = line.strip()
        if line[:1] == b"{":
            return self._json(line.decode("utf-8", "surrogateescape"))
        return self._text(line.decode("latin-1"))

    def _text(self, line: str) -> Fields:
        # A client chooses its user name, spaces and all, but any quote in that is escaped.
        head, _, tail = line.partition('] "')
        who, bracket, time = head.rpartition(" [")
        try:
            columns = _columns('"' + tail)
        except csv.Error:
            raise ValueError(_NOT_A_LOG) from None
        if not bracket or len(columns) < 2:
            raise ValueError(_NOT_A_LOG)
        client, _, rest = who.partition(" ")
        fields = {"time": time, "client": client, "query": ""}
        if not rest.startswith("- ") and " - " in rest:
            # Apache's vhost_combined, or X-Forwarded-For in place of the address.
            before, _, fields["client"] = who.partition(" - ")[0].rpartition(" ")
            if before.endswith(","):
                fields[FORWARDED_FOR] = before[:-1]
        if len(columns) > 5 and self._guesses_hops and self._is_hops(columns[5]):
            fields[FORWARDED_FOR] = columns[5]  # as in nginx's "main"
        for field, index in self._columns:
            if index < len(columns):
                fields[field] = "" if columns[index] == "-" else columns[index]
        return fields

    def _is_hops(self, column: str) -> bool:
        """An address with a port may be ``$upstream_addr``, until the column has had a bare one."""
        found = _HOP.fullmatch(column.rpartition(",")[2].strip().rpartition(" ")[2])
        if found and found[1]:
            self._has_had_hops = True
        return self._has_had_hops and found is not None

    def _learn(self, name: str) -> list[tuple[str, int]]:
        if len(name) > _MAX_NAME:
            return []
        if len(self._seen) >= _MAX_NAMES_SEEN:  # clients can invent headers
            self._seen.clear()
        return self._seen.setdefault(name, self._meanings.get(_plain(name), []))

    def _collect(
        self, record: dict[str, Any], prefix: str, fields: Fields, ranks: dict[str, int]
    ) -> None:
        seen = self._seen
        for name, value in record.items():
            name = prefix + name
            if type(value) is dict:
                if len(name) <= _MAX_NAME:
                    self._collect(value, name + ".", fields, ranks)
                continue
            for field, rank in seen[name] if name in seen else self._learn(name):
                text = value if type(value) is str and value.isascii() else _as_sent(value)
                if (field not in ranks or rank < ranks[field]) and text != _REDACTED:
                    fields[field], ranks[field] = "" if text == "-" else text, rank

    def _json(self, line: str) -> Fields:
        fields: Fields = {}
        if r"\x" in line:
            line = _JSON_ESCAPE.sub(_as_json_escape, line)
        try:
            record, end = self._decode(line)
            self._collect(record, "", fields, {})
        except (ValueError, RecursionError):
            end = 0
        if end < len(line):
            raise ValueError("it is not valid JSON")
        return fields
