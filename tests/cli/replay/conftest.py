import pytest


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Replays logs, each a list of lines or a file's bytes, as 1.log, 2.log and so on."""
    monkeypatch.chdir(tmp_path)

    def run(rules, *logs, options=(), head='name = "api"\nmax_keys = 5000\n'):
        (tmp_path / "rules.toml").write_text(head + rules)
        names = [f"{number}.log" for number, _ in enumerate(logs, 1)]
        for name, log in zip(names, logs, strict=True):
            data = log if isinstance(log, bytes) else "".join(f"{it}\n" for it in log).encode()
            (tmp_path / name).write_bytes(data)
        return cli("replay", "rules.toml", *names, *options)

    return run


@pytest.fixture
def replay(run):
    """The same, and returns the JSON."""

    def replay(rules, *logs, options=(), **more):
        return run(rules, *logs, options=["--json", *options], **more).json

    return replay
