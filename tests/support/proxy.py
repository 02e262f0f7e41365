"""A TCP proxy on loopback that misbehaves on request.

with Proxy(server.address) as proxy:
    proxy.delay = 0.5          # each reply comes that late
    proxy.drop_replies = True  # the server does as it is asked, and nobody hears
    proxy.cut()                # connections end, and so do new ones until restore()
"""

import socket
import threading
import time
from contextlib import suppress


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, target):
        self.target = target
        self.delay = 0
        self.drop_replies = False
        self.drop_requests = False
        self.connections = 0  # ever passed on
        self.requests = []  # what clients have sent, a read at a time
        self._is_cut = False
        self._open = set()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.port = self.address[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def open_connections(self):
        return len(self._open)

    def cut(self):
        with self._lock:
            self._is_cut = True
            _end(*self._open)

    def restore(self):
        self._is_cut = self.drop_replies = self.drop_requests = False
        self.delay = 0

    def close(self):
        _end(self._listener)
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self.target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if self._is_cut:
                    return
                self._open.add(client)
                self.connections += 1
            replies = threading.Thread(target=self._reply, args=[server, client], daemon=True)
            replies.start()
            with suppress(OSError):
                while data := client.recv(65536):
                    self.requests.append(data)
                    if not self.drop_requests:
                        server.sendall(data)
            _end(client, server)
            with self._lock:
                self._open.discard(client)
            replies.join()

    def _reply(self, server, client):
        with suppress(OSError):
            while data := server.recv(65536):
                began = time.monotonic()
                while time.monotonic() < began + self.delay and client in self._open:
                    time.sleep(0.002)  # in steps, so that restore() lets it go
                if not self.drop_replies:
                    client.sendall(data)
        _end(client, server)
