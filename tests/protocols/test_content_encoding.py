"""Decoding of compressed bodies, which stops at the size limit."""

import gzip
import zlib

import brotli
import pytest

from squeezr_addons.protocols.bodies import (
    MAX_RESPONSE_EVENTS,
    BodyTooLargeError,
    EventReader,
    decode_content,
    zstd,
)
from tests.support.proxy import SQUEEZR, Proxy

GIB = 1 << 30
ENCODERS = [
    ("", bytes),
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", brotli.compress),
    ("ZSTD", lambda data: zstd.compress(data[:10]) + zstd.compress(data[10:])),
]


@pytest.fixture(scope="module")
def oversized_bodies():
    """Return a body for each content-encoding that decodes to 1 GiB of spaces."""
    chunk = b" " * (16 << 20)
    chunk_count = GIB // len(chunk)
    bodies = {"zstd": zstd.compress(chunk) * chunk_count}
    for encoding, window_bits in (("gzip", 31), ("deflate", 15)):
        compressor = zlib.compressobj(wbits=window_bits)
        # After a full flush, a block depends on no earlier one, so it can be repeated.
        first, repeated = (compressor.compress(chunk) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
        bodies[encoding] = first + repeated * (chunk_count - 1)
    compressor = brotli.Compressor(quality=1)
    bodies["br"] = b"".join(compressor.process(chunk) for _ in range(chunk_count)) + compressor.finish()
    return bodies


@pytest.mark.parametrize(("encoding", "encode"), ENCODERS)
def test_body_is_decoded_up_to_the_limit(encoding, encode):
    body = b"0123456789" * 20_000
    assert decode_content(encode(body), encoding, len(body)) == body
    with pytest.raises(BodyTooLargeError):
        decode_content(encode(body), encoding, len(body) - 1)


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "br", "zstd", "bz2"])
def test_undecodable_body_raises_value_error(encoding):
    with pytest.raises(ValueError, match=encoding):
        decode_content(b"\xff" * 100, encoding, 1000)


def test_oversized_body_gets_413_under_a_memory_limit(home, upstream, oversized_bodies):
    command = ("prlimit", f"--data={GIB}", SQUEEZR, "run")
    with Proxy(home, command, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as proxy:
        for encoding, body in oversized_bodies.items():
            assert proxy.post_request(body, **{"content-encoding": encoding}).status_code == 413, encoding
    assert upstream.requests == []


@pytest.mark.parametrize(("encoding", "encode"), [*ENCODERS[:3], *ENCODERS[4:]])
def test_compressed_stream_is_read_in_chunks(encoding, encode):
    body = encode(b'data: {"a": 1}\r\n\r\nevent: b\ndata:{"b": 2}\n\ndata: [DONE]\n{"c": 3}')
    reader = EventReader("text/event-stream", encoding)
    chunks = [body[start : start + 7] for start in range(0, len(body), 7)]
    assert [event for chunk in [*chunks, b""] for event in reader.feed_chunk(chunk)] == [{"a": 1}, {"b": 2}, {"c": 3}]


def test_oversized_response_is_not_decoded_whole(oversized_bodies):
    for encoding, body in oversized_bodies.items():
        with pytest.raises(BodyTooLargeError):
            EventReader("application/json", encoding).feed_chunk(body)


def test_response_with_too_many_events_is_not_decoded():
    with pytest.raises(BodyTooLargeError, match="events"):
        EventReader("text/event-stream", "").feed_chunk(b"data: {}\n" * (MAX_RESPONSE_EVENTS + 1))
