"""A Sphinx extension that shows the examples in docstrings as code."""

import ast
import textwrap


def is_example(paragraph):
    """Docstrings have no mark for an example, so it is known by being Python, as no sentence is."""
    try:
        ast.parse(textwrap.dedent(paragraph))
    except SyntaxError:
        return False
    return "(" in paragraph or "=" in paragraph


def mark_examples(app, what, name, member, options, lines):
    paragraphs = [
        f".. code-block:: python\n\n{textwrap.indent(textwrap.dedent(each), '   ')}"
        if is_example(each)
        else each
        for each in "\n".join(lines).split("\n\n")
    ]
    lines[:] = "\n\n".join(paragraphs).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", mark_examples)
    return {"parallel_read_safe": True}
