"""Sphinx's settings, for `make docs`.

The source folder is the repository's root, so that one relative link works here and on GitHub.
"""

import sys
import tomllib
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.append(str(DOCS / "_site"))

project = "pyguard"
release = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]["version"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton", "docstrings"]
root_doc = "docs/index"
include_patterns = ["docs/**.md", "examples/**.md", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "dist"]  # so that Sphinx does not walk them
myst_heading_anchors = 4
smartquotes = False  # it would turn the -- of an option into a dash

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # those of other libraries' base classes
autodoc_preserve_defaults = True
add_module_names = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"pyguard {release}"
html_static_path = ["_site/static"]
html_css_files = ["site.css"]
html_extra_path = ["_site/root"]
html_search_scorer = str(DOCS / "_site/scorer.js")
html_copy_source = False
html_show_copyright = False
html_use_modindex = False
copybutton_exclude = ".gp, .go"  # a console's prompts and output
