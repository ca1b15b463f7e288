"""Decompresses request and response bodies within a size limit, and splits a response into events."""

import re
import sys
import zlib
from collections.abc import Callable
from io import BytesIO
from itertools import islice
from typing import Any

import brotli

from squeezr_addons import rawjson
from squeezr_addons.rawjson import Json

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

type _Decompressor = Callable[[bytes, int], bytes]
"""Returns the decoded chunk of a stream, or a prefix of it that has at least the given number of bytes."""

MAX_RESPONSE_BYTES = 64 << 20
# A stream has at most about one event for each output token.
MAX_RESPONSE_EVENTS = 500_000

_DECOMPRESSION_ERRORS = (zlib.error, brotli.error, zstd.ZstdError, EOFError)
_EVENT_LINE = re.compile(rb'\n(?:data: ?(?=\{)|(?=\{"))(.*)')


class BodyTooLargeError(Exception):
    """The decoded body exceeds the size limit."""


def decode_content(raw_body: bytes, content_encoding: str, max_bytes: int) -> bytes:
    """Return `raw_body` decoded according to `content_encoding`.

    Raise BodyTooLargeError as soon as the output exceeds `max_bytes`, and ValueError if it cannot be decoded.
    """
    try:
        body = _decompress_prefix(raw_body, content_encoding.strip().lower(), max_bytes + 1)
    except _DECOMPRESSION_ERRORS as error:
        raise ValueError(f"the body is not valid for content-encoding {content_encoding!r}: {error}") from error
    if len(body) > max_bytes:
        raise BodyTooLargeError(f"the decoded body exceeds {max_bytes} bytes")
    return body


def _decompress_prefix(data: bytes, encoding: str, length: int) -> bytes:
    """Return the decoded `data`, or a prefix of it that has at least `length` bytes."""
    match encoding:
        case "" | "identity" | "none":
            return data
        case "gzip" | "deflate" | "deflateraw":
            try:
                return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(data, length)
            except zlib.error:  # some clients send deflate without the zlib header
                return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, length)
        case "br":
            return bytes(brotli.Decompressor().process(data, output_buffer_limit=length))
        case "zstd":
            with zstd.ZstdFile(BytesIO(data)) as reader:
                return reader.read(length)
    raise ValueError(f"content-encoding must be gzip, deflate, br or zstd, got {encoding!r}")


class EventReader:
    """Decodes the chunks of a response body (server-sent events, JSON lines or one JSON value) into events."""

    def __init__(self, content_type: str, content_encoding: str) -> None:
        # Some backends send their streams without a content type.
        self._is_stream = "application/json" not in content_type.lower()
        self._decompress = _create_decompressor(content_encoding.strip().lower())
        self._buffer = bytearray()
        self._remaining_bytes = MAX_RESPONSE_BYTES
        self._remaining_events = MAX_RESPONSE_EVENTS

    def feed_chunk(self, chunk: bytes) -> list[Json]:
        """Return the events that `chunk` completes. An empty `chunk` ends the body; a JSON body is one event.

        Raise BodyTooLargeError once the body exceeds MAX_RESPONSE_BYTES or MAX_RESPONSE_EVENTS, and ValueError if it
        cannot be decoded.
        """
        if not chunk:
            return self._decode_events(len(self._buffer))
        try:
            data = self._decompress(chunk, self._remaining_bytes + 1)
        except _DECOMPRESSION_ERRORS as error:
            raise ValueError(f"the response does not match its content-encoding: {error}") from error
        if len(data) > self._remaining_bytes:
            self._buffer.clear()
            raise BodyTooLargeError(f"the decoded response exceeds {MAX_RESPONSE_BYTES} bytes")
        self._remaining_bytes -= len(data)
        self._buffer += data
        if not self._is_stream or b"\n" not in data:
            return []
        return self._decode_events(self._buffer.rindex(b"\n") + 1)

    def _decode_events(self, length: int) -> list[Json]:
        """Remove the first `length` bytes from the buffer, and return their events."""
        data = b"\n" + self._buffer[:length]
        del self._buffer[:length]
        if not self._is_stream:
            return [rawjson.decode_json(data)] if length else []
        lines = [match[1] for match in islice(_EVENT_LINE.finditer(data), self._remaining_events + 1)]
        if len(lines) > self._remaining_events:
            raise BodyTooLargeError(f"the response exceeds {MAX_RESPONSE_EVENTS} events")
        self._remaining_events -= len(lines)
        return list(map(rawjson.decode_json, lines))


def _create_decompressor(encoding: str) -> _Decompressor:
    match encoding:
        case "gzip" | "deflate":
            return _create_frame_decompressor(lambda: zlib.decompressobj(32 + zlib.MAX_WBITS))
        case "br":
            decompressor = brotli.Decompressor()
            return lambda chunk, length: bytes(decompressor.process(chunk, output_buffer_limit=length))
        case "zstd":
            return _create_frame_decompressor(zstd.ZstdDecompressor)
    return lambda chunk, length: chunk


def _create_frame_decompressor(create_decompressor: Callable[[], Any]) -> _Decompressor:
    """Return the decompressor of a stream of gzip members or zstd frames, each of which needs a new object."""
    decompressor = create_decompressor()

    def decompress_chunk(chunk: bytes, length: int) -> bytes:
        nonlocal decompressor
        output = bytearray()
        while chunk and len(output) < length:
            output += decompressor.decompress(chunk, length - len(output))
            chunk = b""
            if decompressor.eof:
                chunk = decompressor.unused_data
                decompressor = create_decompressor()
        return bytes(output)

    return decompress_chunk
