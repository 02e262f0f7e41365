"""A TCP proxy on loopback that misbehaves on request.

with Proxy(server.address) as proxy:
    proxy.round_trip = 0.02    # the server is that far away
    proxy.delay = 0.5          # each reply comes that late
    proxy.stall()              # bytes are held, both ways, until release()
    proxy.hold_replies = True  # the same, one way
    proxy.drop_replies = True  # the server does as it is asked, and nobody hears
    proxy.cut()                # connections end, and so do new ones until restore()

Bytes are delayed as on a network: many can be on their way, and those of a client that has gone
still arrive. The kernel accepts a connection at once, so its first bytes pay for the handshake.
"""

import socket
import threading
import time
from collections import deque
from contextlib import suppress


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _start(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class _Stream:
    """One direction of a connection."""

    def __init__(self, source, sink, *, is_replies, opens_at=0):
        self.source, self.sink, self.is_replies, self.opens_at = source, sink, is_replies, opens_at
        self.in_flight = deque()  # of (when it was sent, bytes); no bytes mark the end
        self.changed = threading.Condition()
        self.is_cut = False

    def cut(self):
        _end(self.source)
        with self.changed:
            self.is_cut = True
            self.changed.notify()


class Proxy:
    def __init__(self, target, round_trip=0):
        self._streams = set()
        self._lock = threading.RLock()
        self.target = target
        self.round_trip = round_trip
        self.connections = 0  # ever passed on
        self.requests = []  # what clients have sent, a read at a time
        self.restore()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.port = self.address[1]
        _start(self._accept)

    def __setattr__(self, name, value):
        """A new setting applies to the bytes that are on their way too."""
        super().__setattr__(name, value)
        for stream in self._streams.copy():
            with stream.changed:
                stream.changed.notify()

    @property
    def open_connections(self):
        return sum(not stream.is_replies for stream in self._streams.copy())

    def stall(self):
        self.hold_requests = self.hold_replies = True

    def release(self):
        self.hold_requests = self.hold_replies = False

    def cut(self):
        with self._lock:
            self._is_cut = True
            for stream in self._streams.copy():
                stream.cut()

    def restore(self):
        """End every fault. The round trip is no fault, and stays."""
        self._is_cut = self.drop_replies = self.drop_requests = False
        self.delay = 0
        self.release()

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
                _start(self._serve, client, time.monotonic() + self.round_trip)

    def _serve(self, client, opens_at):
        with client, suppress(OSError), socket.create_connection(self.target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = _Stream(client, server, is_replies=False, opens_at=opens_at)
            replies = _Stream(server, client, is_replies=True)
            with self._lock:
                if self._is_cut:
                    return
                self._streams.update((requests, replies))
                self.connections += 1
            threads = [_start(self._read, requests), _start(self._read, replies)]
            threads.append(_start(self._deliver, requests))
            self._deliver(replies)
            requests.cut()  # the server has gone
            _end(server)
            for thread in threads:
                thread.join()

    def _is_dropped(self, stream):
        return self.drop_replies if stream.is_replies else self.drop_requests

    def _read(self, stream):
        while True:
            try:
                data = stream.source.recv(65536)
            except OSError:
                data = b""
            with stream.changed:
                if not (data and self._is_dropped(stream)):
                    stream.in_flight.append((max(time.monotonic(), stream.opens_at), data))
                    stream.changed.notify()
            if not data:
                return
            if not stream.is_replies:
                self.requests.append(data)

    def _deliver(self, stream):
        while data := self._next_due(stream):
            if not self._is_dropped(stream):
                with suppress(OSError):
                    stream.sink.sendall(data)
        with suppress(OSError):
            stream.sink.shutdown(socket.SHUT_WR)
        self._streams.discard(stream)

    def _next_due(self, stream):
        with stream.changed:
            while not stream.is_cut:
                left = None
                is_held = self.hold_replies if stream.is_replies else self.hold_requests
                if stream.in_flight and not is_held:
                    sent_at, data = stream.in_flight[0]
                    delay = self.delay if stream.is_replies and data else 0
                    if (left := sent_at + self.round_trip / 2 + delay - time.monotonic()) <= 0:
                        return stream.in_flight.popleft()[1]
                stream.changed.wait(left)
        return b""
