"""A deadline or a slot changes nothing in what a server sends."""

import gevent.socket
import pytest
from gevent.pywsgi import WSGIServer

from pyguard import Rule
from pyguard.middleware import WSGIMiddleware


@pytest.mark.parametrize("chunks", [[b"abcd"], [b"ab", b"c", b"d"]], ids=len)
@pytest.mark.parametrize("limit", [{"deadline": 9}, {"concurrency": 1}], ids=str)
def test_gevent_measures_and_sends_a_whole_list(make_guard, chunks, limit):
    def view(environ, start_response):
        start_response("200 OK", [])
        return chunks

    app = WSGIMiddleware(view, make_guard(Rule("all", **limit)))
    server = WSGIServer(("127.0.0.1", 0), app, log=None)
    server.start()
    try:
        for _ in "ab":
            with gevent.socket.create_connection(server.address, 60) as connection:
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                answer = b"".join(iter(lambda: connection.recv(4096), b""))
            assert b"Content-Length: 4\r\n" in answer
            assert answer.endswith(b"\r\n\r\nabcd")
    finally:
        server.stop()
