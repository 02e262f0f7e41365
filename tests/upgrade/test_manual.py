"""A program that follows the last release's manual keeps working."""

import re

import pytest

from tests.project.test_docs import FRAMEWORKS, IS_GUARDED, examples, run
from tests.support.released import RELEASED

SOURCE = RELEASED / "source"
PAGES = sorted([*SOURCE.glob("docs/*.md"), *SOURCE.glob("examples/**/*.md")])


def test_manual_is_there():
    assert len(PAGES) > 20, "the release is not built: run `make test`"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    run(examples(page), tmp_path)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_readme_guards_an_app(number, tmp_path):
    guard, adapter = (examples(SOURCE / "README.md")[each] for each in (0, number))
    app, client = FRAMEWORKS[re.match(r"# (\w+)", adapter)[1]]
    run([app, guard, adapter, client, IS_GUARDED], tmp_path)
