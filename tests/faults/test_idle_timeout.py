"""A model may think for longer than the ten minutes after which mitmproxy closes an idle connection."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import fake_clock_proxy
from tests.support.caller import RetryingClient, request_next_read
from tests.support.model import is_extension_of
from tests.support.proxy import CLAUDE_HEADERS, Proxy
from tests.support.upstream import MockResponse

PING = b"event: ping\ndata: {}\n\n"
STOP = b'event: message_stop\ndata: {"type": "message_stop"}\n\n'


def test_connection_survives_eleven_idle_minutes(home, model, upstream):
    request_received = threading.Event()
    silence_ended = threading.Event()

    def respond_after_silence(request):
        request_received.set()
        silence_ended.wait()
        return request_next_read(request)

    def iter_stalled_stream():
        yield PING
        silence_ended.wait()
        yield STOP

    with Proxy(home, fake_clock_proxy.build_fake_clock_command(660), SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as proxy:
        model.script = request_next_read
        client = RetryingClient(proxy.url, "task")
        client.run_step()
        model.script = lambda _: MockResponse(iter_stalled_stream(), headers={"content-type": "text/event-stream"})
        request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Think."}]}
        stream = proxy.http.stream("POST", "/v1/messages", json=request, headers=CLAUDE_HEADERS)
        with stream as response, ThreadPoolExecutor() as pool:
            try:
                chunks = response.iter_bytes()
                assert next(chunks) == PING
                model.script = respond_after_silence
                response_future = pool.submit(client.post_request)
                assert request_received.wait(60)
                fake_clock_proxy.advance_proxy_clock(proxy)
            finally:
                silence_ended.set()
            assert b"".join(chunks) == STOP
            assert response_future.result().status_code == 200
        client.run_step()
    assert is_extension_of(model.requests[-1], model.requests[-2])
    assert not model.rejected_requests
