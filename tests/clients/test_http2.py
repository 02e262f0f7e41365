"""Over HTTP/2, calls share a connection."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from pyguard import Refused
from tests.clients.conftest import AsyncHttpx, AsyncHttpx2, Httpx, Httpx2

pytest.importorskip("h2")


def answer_late(listener, clock):
    """Answer each call late, by the fake clock and by the real one."""
    from h2.config import H2Configuration
    from h2.connection import H2Connection
    from h2.events import StreamEnded

    state = H2Connection(H2Configuration(client_side=False))
    state.initiate_connection()
    with listener.accept()[0] as peer, suppress(ConnectionError):
        while data := peer.recv(65536):
            for event in state.receive_data(data):
                if isinstance(event, StreamEnded):
                    time.sleep(0.1)
                    clock.advance(1)
                    state.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
            peer.sendall(state.data_to_send())


@pytest.mark.parametrize("kind", [Httpx, AsyncHttpx, Httpx2, AsyncHttpx2])
def test_short_deadline_does_not_break_the_shared_connection(guard, clock, within, kind):
    def note(event, _):
        events.append(event)

    async def note_async(event, info):
        note(event, info)

    events = []
    trace = note_async if issubclass(kind, AsyncHttpx) else note
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(answer_late, listener, clock)
        sending = {
            "http1": False,
            "http2": True,
            "limits": kind.library.Limits(keepalive_expiry=None),
        }
        with closing(kind(guard, sending, timeout=60)) as client:
            client.send(url)
            with pytest.raises(Refused):
                within(0.01, client.send, url, extensions={"trace": trace})
    # Had the read timed out, so would every other call on the connection.
    assert "http2.receive_response_headers.complete" in events
    assert guard.stats()["breakers"][url]["failed"] == 0
