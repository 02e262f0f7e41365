"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"  # test_tutorial.py follows it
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


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub and the site make them."""
    headings = re.findall(r"^#+ (.+)", prose(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.is_file() and (not anchor or anchor in anchors(target))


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
    "page",
    [each for each in PAGES if examples(each) and each not in (README, TUTORIAL)],
    ids=name_of,
)
def test_examples_run(page, tmp_path):
    run(examples(page), tmp_path)


def test_readme_guards_a_flask_app(tmp_path):
    run([examples(README)[0], FRAMEWORKS["Flask"][1], IS_GUARDED], tmp_path)


@pytest.mark.parametrize("adapter", examples(README)[1:], ids=lambda text: text.split()[1])
def test_readme_guards_other_frameworks(adapter, tmp_path):
    app, client = FRAMEWORKS[re.match(r"# (\w+)", adapter)[1]]
    run([examples(README)[0], app, adapter, client, IS_GUARDED], tmp_path)


def test_readme_lists_every_page_for_users():
    folders = ["docs", "docs/guide", "docs/recipes", "docs/reference"]
    pages = [name_of(page) for folder in folders for page in (ROOT / folder).glob("*.md")]
    unlisted = [page for page in pages if f"({page})" not in prose(README)]
    assert [page for page in unlisted if not re.search("/(index|api-)", page)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "toml")], ids=name_of)
def test_toml_examples_parse(page):
    assert all(tomllib.loads(block) for block in examples(page, "toml"))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    broken = sorted({link for link in links if not leads_somewhere(page, link)})
    assert not broken, "\n".join(broken)


def test_pages_that_the_code_names_exist():
    folders = ["_native", "benchmarks", "examples", "middleware", "pyguard", "scripts", "tests"]
    kinds = {".py", ".pyx", ".pxd", ".h", ".lua"}
    files = [each for name in folders for each in (ROOT / name).rglob("*") if each.suffix in kinds]
    named = {page for each in files for page in re.findall(r"docs/[\w/-]+\.md", each.read_text())}
    assert "docs/tutorial.md" in named
    assert sorted(page for page in named if not (ROOT / page).exists()) == []
