"""Compares text without a call into CPython, which costs more than a short comparison."""

from cpython.unicode cimport (
    PyUnicode_CheckExact, PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND,
)
from libc.string cimport memcmp, strlen


cdef inline bint equals(object text, const char* word) except -1:
    """``text == word``, for a word in ASCII. The C compiler unrolls it for a literal."""
    if not PyUnicode_CheckExact(text):
        return text == word.decode("ascii")
    return (PyUnicode_GET_LENGTH(text) == strlen(word) and PyUnicode_KIND(text) == 1
            and memcmp(PyUnicode_DATA(text), word, strlen(word)) == 0)
