"""The command line of each server. It has the server's defaults, but for workers and logs."""

import sys
import sysconfig
from pathlib import Path

from .apps.common import WORKERS
from .setups import Setup

PROCESSES = {"sync": WORKERS, "uwsgi": WORKERS, "gthread": WORKERS // 2}  # the others have one

_GUNICORN: dict[str, list[object]] = {
    "sync": ["--preload"],
    "gthread": ["--preload"],
    "gevent": ["--worker-class", "gevent"],
}


def command(
    setup: Setup,
    address: tuple[str, int] | str,
    processes: int,
    pem: str,
    *,
    threads: int,
    shares_port: bool,
) -> list[str]:
    """``address`` is text for a Unix socket. ``pem`` is the file of a certificate and its key.

    ``threads`` and ``shares_port`` are for gunicorn alone.
    """
    app = f"{__package__}.apps.{setup.framework.partition('-')[0]}_app:app"
    unix, tls = isinstance(address, str), setup.transport == "tls"
    host, port = ("", 0) if isinstance(address, str) else address
    where = address if unix else f"{host}:{port}"
    bind = ["--bind", f"unix:{where}" if unix else where]
    bind += ["--certfile", pem, "--keyfile", pem] * tls
    uds = ["--uds", where] if unix else ["--host", host, "--port", port]
    words: list[object] = [sys.executable, "-m"]
    match setup.server:
        case "sync" | "gthread" | "gevent":
            words += ["gunicorn", app, *bind, "--workers", processes, "--no-control-socket"]
            words += _GUNICORN[setup.server] + ["--reuse-port"] * shares_port
            words += ["--threads", threads] * (setup.server == "gthread")
        case "uwsgi":
            words = [Path(sysconfig.get_path("scripts"), "uwsgi"), "--module", app, "--master"]
            words += ["--processes", processes, "--virtualenv", sys.prefix]
            words += ["--need-app", "--disable-logging"]
            words += ["--https-socket", f"{where},{pem},{pem}"] if tls else ["--http-socket", where]
        case "waitress":
            words += ["waitress", f"--unix-socket={where}" if unix else f"--listen={where}", app]
        case "granian-wsgi" | "granian-asgi":
            words += ["granian", app, *uds, "--interface", setup.server.removeprefix("granian-")]
            words += ["--blocking-threads", WORKERS] * (setup.server == "granian-wsgi")
            words += ["--ssl-certificate", pem, "--ssl-keyfile", pem] * tls
        case "uvicorn":
            words += ["uvicorn", app, *uds, "--no-access-log"]
            words += ["--ssl-certfile", pem, "--ssl-keyfile", pem] * tls
        case "hypercorn":
            words += ["hypercorn", app, *bind]
        case "daphne":
            words += ["daphne", app, "--verbosity", 0]
            if tls:
                words += ["--endpoint", f"ssl:{port}:interface={host}:privateKey={pem}"]
            else:
                words += ["--unix-socket", where] if unix else ["--bind", host, "--port", port]
    return [str(word) for word in words]
