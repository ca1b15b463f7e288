"""Loopback mocks of an upstream proxy, and of a scripted provider for every API over HTTP and WebSocket."""

import json
import socket
import socketserver
import sys
import threading
from urllib.parse import urlsplit

from wsproto import ConnectionType, WSConnection
from wsproto.events import AcceptConnection, CloseConnection, Ping, TextMessage
from wsproto.extensions import PerMessageDeflate

from tests.support.dialects import DIALECTS
from tests.support.model import make_text_block
from tests.support.upstream import MockResponse

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DIALECT_BY_PATH_SUFFIX = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/api/chat": "ollama",
    "v1internal:generateContent": "code-assist",
    "v1internal:streamGenerateContent": "code-assist",
    "enerateContent": "gemini",
}
DROP_CONNECTION = object()
"""A script returns this to close the WebSocket in the middle of a response."""


class Provider:
    """`script` takes the dialect and the request, with the server-side history prepended to its input."""

    def __init__(self, script=lambda dialect, request: [make_text_block("Done.")], *, supports_websockets=True):
        self.script = script
        self.supports_websockets = supports_websockets
        self.requests = []
        self.frames = []
        self._history_by_response_id = {}

    def handle_request(self, received):
        path = received.path.partition("?")[0]
        if received.headers.get("upgrade") == "websocket":
            return self._serve_websocket(received) if self.supports_websockets else MockResponse(b"{}", 426)
        name = next((name for suffix, name in _DIALECT_BY_PATH_SUFFIX.items() if path.endswith(suffix)), None)
        if not name:
            return MockResponse(b'{"error": {"message": "no such path"}}', 404)
        body = zstd.decompress(received.body) if received.headers.get("content-encoding") == "zstd" else received.body
        request = json.loads(body)
        response_id, response = self._run_script(DIALECTS[name], request)
        if isinstance(response, MockResponse):
            return response
        stream = request.get("stream") or "stream" in path
        return DIALECTS[name].build_response(response, stream, response_id)

    def _run_script(self, dialect, request):
        previous_id = request.get("previous_response_id")
        if previous_id:
            request = request | {"input": self._history_by_response_id.get(previous_id, []) + request["input"]}
        response_id = f"resp_{len(self._history_by_response_id)}_{id(self)}"
        response = []
        if request.get("generate") is not False:  # not a warm-up request
            self.requests.append(request)
            response = self.script(dialect, request)
        history = []
        if isinstance(response, list) and isinstance(request.get("input"), list):
            history = request["input"] + [dialect.encode_item("assistant", block) for block in response]
        self._history_by_response_id[response_id] = history
        return response_id, response

    def _serve_websocket(self, received):
        peer = WSConnection(ConnectionType.SERVER)
        fragments = []
        peer.initiate_upgrade_connection([(k.encode(), v.encode()) for k, v in received.headers.items()], received.path)
        next(peer.events())
        received.connection.sendall(peer.send(AcceptConnection(extensions=[PerMessageDeflate()])))
        while data := received.connection.recv(1 << 16):
            peer.receive_data(data)
            for event in peer.events():
                if isinstance(event, Ping | CloseConnection):
                    received.connection.sendall(peer.send(event.response()))
                elif isinstance(event, TextMessage):
                    fragments.append(event.data)
                    if event.message_finished:
                        for frame in self._generate_frames("".join(fragments)):
                            received.connection.sendall(peer.send(TextMessage(json.dumps(frame))))
                        fragments.clear()
        raise ConnectionError  # ends the HTTP handler without an error

    def _generate_frames(self, text):
        self.frames.append(text)
        if not text.startswith("{") or json.loads(text)["type"] != "response.create":
            yield {"type": "echo", "text": text}
            return
        response_id, response = self._run_script(DIALECTS["responses"], json.loads(text))
        if response is DROP_CONNECTION:
            yield DIALECTS["responses"].build_events([], response_id)[0]
            raise ConnectionError
        if isinstance(response, dict):
            yield response
        else:
            yield from DIALECTS["responses"].build_events(response, response_id)


class MockUpstreamProxy(socketserver.ThreadingTCPServer):
    """Tunnels each host name in `hosts` to its loopback port, and answers 403 for all others."""

    daemon_threads = True

    def __init__(self, hosts=None):
        super().__init__(("127.0.0.1", 0), _TunnelHandler)
        self.hosts = hosts or {}
        self.request_heads = []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients may close a tunnel at any time


class _TunnelHandler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b"")).decode()
        self.server.request_heads.append(head)
        port = self.server.hosts.get(urlsplit(f"//{head.split()[1]}").hostname)
        if not port:
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", port)) as upstream_socket:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=_relay_bytes, args=(self.connection, upstream_socket), daemon=True).start()
            _relay_bytes(upstream_socket, self.connection)


def _relay_bytes(source, sink):
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        pass
