"""A loopback HTTP server that mocks a provider."""

import contextlib
import json
import socket
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class ReceivedRequest:
    method: str
    path: str
    headers: dict
    body: bytes
    connection: object = None

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class MockResponse:
    body: object = b""
    """Bytes, or an iterable of chunks to stream."""
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


def reset_connection(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    raise ConnectionResetError


class Upstream:
    """`handle_request` takes a ReceivedRequest and returns a MockResponse."""

    def __init__(self, handle_request):
        self.handle_request = handle_request
        self.requests = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.upstream = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 resets clients that connect concurrently


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        if "chunked" in headers.get("transfer-encoding", ""):
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        request = ReceivedRequest(self.command, self.path, headers, body, self.connection)
        self.server.upstream.requests.append(request)
        self._send_response(self.server.upstream.handle_request(request))

    do_GET = do_HEAD = do_DELETE = do_OPTIONS = do_POST

    def _send_response(self, response):
        has_length = isinstance(response.body, bytes)
        framing = {"content-length": len(response.body)} if has_length else {"transfer-encoding": "chunked"}
        self.send_response(response.status)
        for name, value in (response.headers | framing).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if has_length:
            self.wfile.write(response.body)
            return
        for chunk in response.body:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
