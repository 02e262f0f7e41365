"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])

# For each of the README's frameworks: the app that its reader has already, and a client of it.
FRAMEWORKS = {
    "Flask": (
        "import flask; app = flask.Flask('app')",
        "client = app.test_client()",
    ),
    "Django": (
        "MIDDLEWARE = []; urlpatterns = []",
        "import django.conf, django.test\n"
        "django.conf.settings.configure(\n"
        "    MIDDLEWARE=MIDDLEWARE, PYGUARD=PYGUARD, ROOT_URLCONF=__name__, ALLOWED_HOSTS=['*'])\n"
        "django.setup(); client = django.test.Client()",
    ),
    "FastAPI": (
        "import fastapi.testclient; app = fastapi.FastAPI()",
        "client = fastapi.testclient.TestClient(app)",
    ),
}
IS_GUARDED = """
assert "RateLimit" not in client.get("/healthz").headers
statuses = [client.get("/").status_code for _ in range(300)]
assert statuses[:100] == [404] * 100 and 429 in statuses, statuses
"""


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def run(blocks, directory):
    """In a process of its own: examples configure frameworks, and leave their guards open."""
    program = directory / "example.py"
    program.write_text("\n".join(blocks))
    runner = ["-m", "pytest"] if "\ndef test_" in program.read_text() else []
    done = subprocess.run(
        [sys.executable, *runner, program], cwd=directory, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != README and examples(page)], ids=name_of
)
def test_examples_run(page, tmp_path):
    run(examples(page), tmp_path)


@pytest.mark.parametrize("number", range(1, len(examples(README))))
def test_readme_guards_an_app(number, tmp_path):
    guard, adapter = examples(README)[0], examples(README)[number]
    app, client = FRAMEWORKS[re.match(r"# (\w+)", adapter)[1]]
    run([app, guard, adapter, client, IS_GUARDED], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_readme_lists_every_page():
    assert [page for page in ROOT.glob("docs/*.md") if name_of(page) not in prose(README)] == []
