"""Matches paths against a tree of patterns. The cost does not grow with the number of patterns."""

cimport cython

from urllib.parse import urlparse

MAX_SEGMENTS = 64  # in a pattern, which bounds the depth of recursion
cdef frozenset ASSETS = frozenset(["css", "ico", "js", "map", "mjs"])


cdef bint _is_format(str suffix) except -1:
    """True of `json`. But `/v1.1` is a version, and `/login.css` is a static file."""
    for letter in suffix:
        if not ("a" <= letter <= "z" or "0" <= letter <= "9"):
            return False
    return len(suffix) and suffix[0] > "9" and suffix not in ASSETS


cdef list _split(str path):
    """Return the segments that are not empty."""
    cdef list segments = []
    cdef Py_ssize_t at, start = 0
    for at, letter in enumerate(path):
        if letter == "/":
            if at > start:
                segments.append(path[start:at])
            start = at + 1
    if start < len(path):
        segments.append(path[start:])
    return segments


cdef str _path_of_url(str target):
    try:
        return urlparse(target).path
    except ValueError:
        return ""


cdef list _resolve_dots(list segments):
    cdef list resolved = []
    for segment in segments:
        if segment == "..":
            del resolved[len(resolved) - 1:]
        elif segment != ".":
            resolved.append(segment)
    return resolved


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Match:
    """A rule whose pattern fits a path. Requests share one, unless the pattern has params."""

    cdef bint is_rest(self, str name) except -1:
        return self.pattern.params[name] == len(self.pattern.segments)

    cdef str param(self, str name):
        cdef Py_ssize_t position = self.pattern.params[name]
        return "/".join(self.segments[position:]) if self.is_rest(name) else self.segments[position]

    cdef bint is_last(self, str name) except -1:
        """Whether the param's segment ends the path, and so may have a format suffix."""
        return self.pattern.params[name] == len(self.segments) - 1


cdef int _insert(Match match, list params, list found) except -1:
    """Add a match to `found`, in the order of the rules, unless its rule is there already."""
    cdef Py_ssize_t low = 0, high = len(found), middle
    cdef Match own
    while low < high:
        middle = (low + high) // 2
        if (<Match>found[middle]).rule == match.rule:
            return 0
        if (<Match>found[middle]).rule < match.rule:
            low = middle + 1
        else:
            high = middle
    if match.has_params:
        own = Match.__new__(Match)
        own.rule, own.pattern, own.segments = match.rule, match.pattern, params
        match = own
    found.insert(low, match)
    return 0


@cython.final
cdef class Paths:
    """A node of the tree of patterns, which has one level for each segment."""

    def __init__(self):
        self.literals = {}
        self.ending = []
        self.continuing = []

    def add(self, pattern, Py_ssize_t rule):
        """In ``pattern.segments`` None is any one segment; ``pattern.rest`` allows more."""
        cdef Paths node = self
        cdef Match match = Match.__new__(Match)
        match.rule, match.pattern, match.has_params = rule, pattern, len(pattern.params) > 0
        for segment in pattern.segments:
            if segment is None:
                node.wildcard = node.wildcard or Paths()
                node = node.wildcard
            else:
                node = node.literals.setdefault(segment, Paths())
        (node.continuing if pattern.rest else node.ending).append(match)

    cdef int collect(self, list segments, Py_ssize_t depth, list params, list found) except -1:
        """Add the patterns that fit `segments[depth:]`. They read their params from `params`."""
        for match in self.continuing:
            _insert(<Match>match, params, found)
        if depth == len(segments):
            for match in self.ending:
                _insert(<Match>match, params, found)
            return 0
        child = self.literals.get(segments[depth]) if self.literals else None
        if child is not None:
            (<Paths>child).collect(segments, depth + 1, params, found)
        if self.wildcard is not None and <str>segments[depth]:
            self.wildcard.collect(segments, depth + 1, params, found)
        return 0

    cdef int collect_formats(self, list segments, list found) except -1:
        """Collect with and without a format suffix, which REST framework's routers accept."""
        self.collect(segments, 0, segments, found)
        if segments and "." in <str>segments[-1]:
            stem, _, suffix = segments[-1].rpartition(".")
            if _is_format(suffix):  # with no stem, `/api/.json` is `/api/`
                self.collect(segments[:-1] + ([stem] if stem else []), 0, segments, found)
        return 0

    cdef int match_loosely(self, str path, list found) except -1:
        """Add a Match for each rule that fits the path in any form that a router may give it."""
        cdef list segments = _split(path)
        # A rule takes its params from the first form that fits, so these two come first.
        if path and path[0] != "/":  # Quart reads a whole URL, and drops its `;params`
            self.match_loosely("/" + _path_of_url(path), found)
        if "\ufffd" in path:  # Bottle drops bytes that are not UTF-8
            self.match_loosely("/" + path.replace("\ufffd", ""), found)
        self.collect_formats(segments, found)
        if "." in path and ("." in segments or ".." in segments):
            self.collect_formats(_resolve_dots(segments), found)
        if path and path[-1] == "\n":  # a router's expression that ends in $ ignores it
            self.collect_formats(_split(path[:-1]), found)
        return 0

    cdef bint matches_strictly(self, str path) except -1:
        """Whether the path fits as it is written, and no router can read it as another path."""
        cdef list segments = _split(path), found = []
        cdef Py_ssize_t last = len(segments) - 1
        if not path or path[0] != "/":
            return False
        if path[-1] == "/":
            segments.append("")
        self.collect(segments, 0, segments, found)
        if not found or "//" in path or "\ufffd" in path or "." in segments or ".." in segments:
            return False
        if last < 0 or (<str>segments[last])[0] not in ".\n":
            return True
        # `/ping/.json` fits `/ping/<id>`, but a router may take it for `/ping/`.
        return (<Match>found[0]).pattern.segments[last:last + 1] != (None,)
