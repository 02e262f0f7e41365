"""What the servers that tests start have in common."""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig

HOST = "127.0.0.1"


def find_program(name):
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    assert found, f"{name} is not on PATH; `make test` installs one in .venv"
    return found


def reserve_port(cleanup, port=0):
    """Bound but not listening: a server can take the port, and nobody else is given it."""
    reservation = cleanup.enter_context(socket.socket())
    reservation.bind((HOST, port))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation.getsockname()[1]


class Program:
    """Has a ``process``, which a test can freeze or kill."""

    process: subprocess.Popen

    def stop(self):
        """As in a crash: nothing is saved."""
        self.process.kill()
        self.process.wait()

    def freeze(self):
        """Return once it has stopped. The kernel still accepts connections for it."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
