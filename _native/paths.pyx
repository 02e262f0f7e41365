"""Path patterns, in a tree of segments: the cost of matching does not grow with their number."""

cimport cython

MAX_SEGMENTS = 64


@cython.final
@cython.freelist(8)
cdef class Match:
    """A rule whose pattern fits, and the segments of the path that it fits."""

    def __lt__(self, Match other not None):
        return self.rule < other.rule


cdef int _note(list entries, list segments, list found) except -1:
    cdef Match match
    for rule, pattern in entries:
        match = Match.__new__(Match)
        match.rule = rule
        match.pattern = pattern
        match.segments = segments
        found.append(match)
    return 0


cdef list _split(str path):
    """The segments that are not empty."""
    return [segment for segment in path.split("/") if segment]


cdef list _resolve(list segments):
    cdef list resolved = []
    for segment in segments:
        if segment == "..":
            del resolved[len(resolved) - 1:]
        elif segment != ".":
            resolved.append(segment)
    return resolved


@cython.final
cdef class Paths:
    def __init__(self):
        self.literals = {}
        self.ending = []
        self.continuing = []

    def add(self, pattern, Py_ssize_t rule):
        """In ``pattern.segments`` None is any one segment; ``pattern.rest`` allows more."""
        cdef Paths node = self
        for segment in pattern.segments:
            if segment is None:
                node.wildcard = node.wildcard or Paths()
                node = node.wildcard
            else:
                node = node.literals.setdefault(segment, Paths())
        (node.continuing if pattern.rest else node.ending).append((rule, pattern))

    cdef int collect(self, list segments, Py_ssize_t depth, list found) except -1:
        _note(self.continuing, segments, found)
        if depth == len(segments):
            return _note(self.ending, segments, found)
        segment = segments[depth]
        child = self.literals.get(segment)
        if child is not None:
            (<Paths>child).collect(segments, depth + 1, found)
        if self.wildcard is not None and segment:
            self.wildcard.collect(segments, depth + 1, found)
        return 0

    cdef int match_loosely(self, str path, list found) except -1:
        """Add a Match for each pattern that fits any reading of the path that a router may take."""
        cdef list segments = _split(path)
        self.collect(segments, 0, found)
        if "." in path and (".." in segments or "." in segments):
            self.collect(_resolve(segments), 0, found)
        if path.endswith("\n"):  # a router's regular expression that ends in $ ignores it
            self.collect(_split(path[:len(path) - 1]), 0, found)
        return 0

    cdef bint matches_strictly(self, str path) except -1:
        """Only a path as it is written, which no router can take for another."""
        cdef list found = [], segments
        if not path.startswith("/"):
            return False
        segments = path[1:].split("/")
        self.collect(segments, 0, found)
        return len(found) > 0 and not ("//" in path or ".." in segments or "." in segments)
