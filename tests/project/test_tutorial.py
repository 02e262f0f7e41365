"""Follows the tutorial in an empty directory, under gunicorn.

A block whose first line is a comment is saved as the file that this names. A console block's
commands are run, and must print what it shows, where ``...`` stands for any text.
"""

import doctest
import os
import re
import subprocess
import sysconfig
from contextlib import ExitStack

from tests.project.test_docs import TUTORIAL
from tests.support.servers import TIMEOUT, serve
from tests.support.waiting import wait_until

ADDRESS = "127.0.0.1:8000"
# A date, a line of the log that four workers write, and the time until the next token.
DEPENDS_ON_TIMING = re.compile(
    r"\d{4}-\S+ \S+|(?<=log:)\d+|(?<=Retry-After: )\d+|[\d.]+ min(?= +refuse)"
)
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Reader:
    """Has two terminals: one for gunicorn, and one for the other commands."""

    def __init__(self, directory, terminal):
        self.directory, self.terminal = directory, terminal
        self.address = ADDRESS  # until the server has a free port
        self.typed = []

    def save(self, text):
        name = re.match(r"# (\S+)\n", text)[1]
        (self.directory / name).write_text(text.replace(ADDRESS, self.address))

    def start_gunicorn(self, app, *options):
        self.terminal.close()
        (self.directory / "server.log").unlink(missing_ok=True)
        options = list(options)
        del options[(bind := options.index("--bind")) : bind + 2]
        started = serve("gunicorn-sync", app, self.directory, options=options, ready=None)
        server = self.terminal.enter_context(started)
        wait_until(lambda: "Listening at" in server.log, TIMEOUT)
        self.address = "{}:{}".format(*server.address)

    def type(self, command, shown):
        self.typed.append(command)
        if command.startswith("gunicorn "):
            return self.start_gunicorn(*command.split()[1:])
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command.replace(ADDRESS, self.address)],
            cwd=self.directory,
            env=os.environ | {"PATH": path, "COLUMNS": "100", "no_proxy": "*"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, done.stdout
        shown = DEPENDS_ON_TIMING.sub("...", shown)
        assert doctest.OutputChecker().check_output(shown, done.stdout, LOOSELY), done.stdout
        return None


def test_tutorial_prints_what_it_shows(tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks.pop(0)[0] == "sh"  # the install, which test_packaging.py covers
    with ExitStack() as terminal:
        reader = Reader(tmp_path, terminal)
        for language, text in blocks:
            if language != "console":
                reader.save(text)
                continue
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                reader.type(*step.split("\n", 1))
    assert len(reader.typed) == TUTORIAL.read_text().count("\n$ ") > 10
