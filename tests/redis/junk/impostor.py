"""A server on loopback that passes commands to a real Redis, and changes some of its replies."""

import hashlib
import socket
import socketserver
import threading
from collections import defaultdict, deque
from contextlib import contextmanager, suppress

from tests.support.redis import HOST


def encoded(value):
    """A value in Redis's protocol. A ``str`` is a whole line, such as "-ERR no"."""
    if isinstance(value, list):
        return b"*%d\r\n%b" % (len(value), b"".join(map(encoded, value)))
    if isinstance(value, bytes):
        return b"$%d\r\n%b\r\n" % (len(value), value)
    if isinstance(value, str):
        return value.encode() + b"\r\n"
    return b"$-1\r\n" if value is None else b":%d\r\n" % value


def _read(stream):
    if not (line := stream.readline()):
        raise ConnectionError
    if line[:1] == b"*":
        return [_read(stream) for _ in range(int(line[1:]))]
    if line[:1] == b"$":
        return None if line[1:2] == b"-" else stream.read(int(line[1:]) + 2)[:-2]
    return line[:-2].decode()


def _sha(source):
    return hashlib.sha1(source).hexdigest().encode()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(self.server.target) as real,
            real.makefile("rb") as replies,
        ):
            while words := _read(self.rfile):
                real.sendall(encoded(words))
                self.wfile.write(encoded(self.server.reply_to(words, _read(replies))))


class _Impostor(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__((HOST, 0), _Handler)
        self.target, self.port = target, self.server_address[1]
        self.url = f"redis://{HOST}:{self.port}"
        self.answers = {}  # by the name of a command: what it always gets
        self._lies = defaultdict(deque)

    def lies_to(self, script):
        """A queue of functions. Each is given one true reply, and returns what is sent."""
        return self._lies[_sha(script.source)]

    def reply_to(self, words, truth):
        if words[0].startswith(b"EVAL"):
            lies = self._lies[_sha(words[1]) if words[0] == b"EVAL" else words[1]]
            with suppress(IndexError):
                return lies.popleft()(truth)
        return self.answers.get(words[0], truth)


@contextmanager
def impostor_of(server):
    with _Impostor(server.address) as impostor:
        threading.Thread(target=impostor.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield impostor
        finally:
            impostor.shutdown()
