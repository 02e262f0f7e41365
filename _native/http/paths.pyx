"""Path patterns, in a tree of segments: the cost of matching does not grow with their number.

A path is matched where it lies, and no string is made of its segments.
"""

cimport cython
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND, PyUnicode_READ

MAX_SEGMENTS = DEEPEST

# `/login.css` is a file beside the view `/login`, and no format of its answer.
cdef tuple ASSETS = ("css", "ico", "js", "map", "mjs")


cdef inline uint64_t _mix(uint64_t digest, Py_UCS4 letter) noexcept:
    # It needs no secret, since clients put nothing in the tables that it is for.
    return digest * 33 + <uint64_t>letter


cdef void _split(str path, Segments* segments) noexcept:
    cdef const void* data = PyUnicode_DATA(path)
    cdef int kind = PyUnicode_KIND(path)
    cdef Py_ssize_t at, size = len(path), start = 0
    cdef uint64_t digest = 0
    cdef Py_UCS4 letter
    segments.count = segments.has_dots = segments.has_gap = segments.has_junk = 0
    for at in range(size + 1):
        letter = PyUnicode_READ(kind, data, at) if at < size else 47
        if letter != "/":
            digest = _mix(digest, letter)
            segments.has_junk |= letter == 0xFFFD
            continue
        if at == start:
            segments.has_gap |= 0 < at < size
        else:
            segments.has_dots |= (at - start <= 2 and PyUnicode_READ(kind, data, start) == "."
                                  and PyUnicode_READ(kind, data, at - 1) == ".")
            _append(segments, start, at - start, digest)
        start, digest = at + 1, 0


cdef inline void _append(
    Segments* segments, Py_ssize_t start, Py_ssize_t size, uint64_t digest
) noexcept:
    if segments.count < DEEPEST + 2:
        segments.items[segments.count] = Segment(start, size, digest)
        segments.count += 1


cdef inline bint _spells(str path, const Segment* segment, str text) noexcept:
    cdef Py_ssize_t at
    if len(text) != segment.size:
        return False
    for at in range(segment.size):
        if (PyUnicode_READ(PyUnicode_KIND(path), PyUnicode_DATA(path), segment.start + at)
                != PyUnicode_READ(PyUnicode_KIND(text), PyUnicode_DATA(text), at)):
            return False
    return True


cdef bint _drop_format(str path, Segments* segments) noexcept:
    """Take a suffix such as `.json` off the last segment, as REST framework's routers do."""
    cdef const void* data = PyUnicode_DATA(path)
    cdef int kind = PyUnicode_KIND(path)
    cdef Py_ssize_t at, dot, end
    cdef Py_UCS4 letter = 0
    cdef Segment* last
    cdef Segment suffix
    if segments.count == 0:
        return False
    last = &segments.items[segments.count - 1]
    dot = end = last.start + last.size
    while dot > last.start:
        dot -= 1
        letter = PyUnicode_READ(kind, data, dot)
        if not ("a" <= letter <= "z" or "0" <= letter <= "9"):
            break
    if letter != "." or dot == end - 1:
        return False
    if PyUnicode_READ(kind, data, dot + 1) <= 57:  # a digit: `/v1.1` is a version
        return False
    suffix = Segment(dot + 1, end - dot - 1, 0)
    for asset in ASSETS:
        if _spells(path, &suffix, <str>asset):
            return False
    last.size, last.digest = dot - last.start, 0
    for at in range(last.start, dot):
        last.digest = _mix(last.digest, PyUnicode_READ(kind, data, at))
    if last.size == 0:  # `/api/.json` is `/api/`
        segments.count -= 1
    return True


cdef str _path_of_url(str target):
    from urllib.parse import urlparse

    try:
        return urlparse(target).path
    except ValueError:
        return ""


cdef str _resolve(str path):
    cdef list resolved = []
    for segment in path.split("/"):
        if segment == "..":
            del resolved[len(resolved) - 1:]
        elif segment and segment != ".":
            resolved.append(segment)
    return "/".join(resolved)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Match:
    """A rule whose pattern fits. Requests share it, unless the pattern has params."""

    cdef bint is_rest(self, str name) except -1:
        return self.pattern.params[name] == len(self.pattern.segments)

    cdef str param(self, str name):
        cdef Py_ssize_t position = self.pattern.params[name]
        cdef Segments segments
        cdef Segment* segment = &segments.items[position]
        if self.is_rest(name):
            return "/".join([part for part in self.path.split("/") if part][position:])
        _split(self.path, &segments)
        return self.path[segment.start:segment.start + segment.size]

    cdef bint is_last(self, str name) except -1:
        """Whether that param's segment ends the path, and so may have a format's suffix."""
        cdef Segments segments
        _split(self.path, &segments)
        return self.pattern.params[name] == segments.count - 1


cdef int _note(Match match, str path, list found) except -1:
    """Keeps `found` in the order of the rules, with the first match of each."""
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
        own.rule, own.pattern, own.path = match.rule, match.pattern, path
        match = own
    if low == len(found):
        found.append(match)
    else:
        found.insert(low, match)
    return 0


@cython.final
cdef class Paths:
    """A node of the tree. Its `literals` are a hash table of nodes, at most half full."""

    def __init__(self):
        self.literals = [None]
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
                node = node.literal(segment)
        (node.continuing if pattern.rest else node.ending).append(match)

    cdef Py_ssize_t place_of(self, str path, const Segment* segment) except -1:
        """Where that segment's node is in `literals`, or would be."""
        cdef Py_ssize_t last = len(self.literals) - 1
        cdef Py_ssize_t place = <Py_ssize_t>(segment.digest * 0x9E3779B97F4A7C15ULL >> 33) & last
        cdef Paths node
        while self.literals[place] is not None:
            node = <Paths>self.literals[place]
            if node.digest == segment.digest and _spells(path, segment, node.segment):
                break
            place = (place + 1) & last
        return place

    cdef Paths literal(self, str text):
        """The node that follows for this segment, made if need be."""
        cdef Segment whole = Segment(0, len(text), 0), moved
        cdef Paths node
        cdef list old = self.literals
        if 2 * (self.literal_count + 1) > len(old):
            self.literals = [None] * (2 * len(old))
            for node in filter(None, old):
                moved = Segment(0, len(node.segment), node.digest)
                self.literals[self.place_of(node.segment, &moved)] = node
        for letter in text:
            whole.digest = _mix(whole.digest, letter)
        place = self.place_of(text, &whole)
        if self.literals[place] is None:
            node = self.literals[place] = Paths()
            node.segment, node.digest = text, whole.digest
            self.literal_count += 1
        return self.literals[place]

    cdef int collect(
        self, str path, const Segments* segments, Py_ssize_t depth, list found
    ) except -1:
        for match in self.continuing:
            _note(<Match>match, path, found)
        if depth == segments.count:
            for match in self.ending:
                _note(<Match>match, path, found)
            return 0
        child = self.literals[self.place_of(path, &segments.items[depth])]
        if child is not None:
            (<Paths>child).collect(path, segments, depth + 1, found)
        if self.wildcard is not None and segments.items[depth].size:
            self.wildcard.collect(path, segments, depth + 1, found)
        return 0

    cdef int collect_formats(self, str path, Segments* segments, list found) except -1:
        self.collect(path, segments, 0, found)
        if _drop_format(path, segments):
            self.collect(path, segments, 0, found)
        return 0

    cdef int match_loosely(self, str path, list found) except -1:
        """Add a Match for each rule that fits any reading of the path that a router may take."""
        cdef Segments segments
        cdef Py_ssize_t last = len(path) - 1
        # A rule takes its params from the first reading that fits, so these two come first.
        if last >= 0 and path[0] != "/":  # Quart reads a whole URL, and drops its `;params`
            self.match_loosely("/" + _path_of_url(path), found)
        _split(path, &segments)
        if segments.has_junk:  # Bottle leaves it out
            self.match_loosely("/" + path.replace("\ufffd", ""), found)
        self.collect_formats(path, &segments, found)
        if segments.has_dots:
            reading = _resolve(path)
            _split(reading, &segments)
            self.collect_formats(reading, &segments, found)
        if last >= 0 and path[last] == "\n":  # a router's expression that ends in $ ignores it
            reading = path[:last]
            _split(reading, &segments)
            self.collect_formats(reading, &segments, found)
        return 0

    cdef bint matches_strictly(self, str path) except -1:
        """Only a path as it is written, which no router can take for another."""
        cdef Segments segments
        cdef list found = []
        cdef Py_ssize_t last
        cdef Match match
        if not path or path[0] != "/":
            return False
        _split(path, &segments)
        if segments.has_dots or segments.has_gap or segments.has_junk:
            return False
        last = segments.count - 1
        if path[len(path) - 1] == "/":
            _append(&segments, len(path), 0, 0)
        self.collect(path, &segments, 0, found)
        if not found or last < 0 or path[segments.items[last].start] not in ".\n":
            return len(found) > 0
        # `/ping/.json` fits `/ping/<id>`, but a router may take it for `/ping/`.
        match = found[0]
        return match.pattern.segments[last:last + 1] != (None,)
