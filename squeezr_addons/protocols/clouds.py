"""The Messages API on Bedrock and Vertex AI, which name the model in the path, and Bedrock's event stream.

Bedrock Mantle and Foundry serve the Messages API unchanged.
"""

import base64
import importlib
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from squeezr_addons import rawjson
from squeezr_addons.protocols import anthropic, gemini
from squeezr_addons.protocols.models import Api, Request
from squeezr_addons.rawjson import Json

EVENT_STREAM_CONTENT_TYPE = "application/vnd.amazon.eventstream"
SIGV4_SCHEME = "AWS4-"
REGION_PATTERN = r"[a-z]{2,20}(?:-[a-z0-9]{1,12}){0,3}"
"""An AWS region or a Google Cloud location. It becomes part of a host name."""

_SIGNATURE_SCOPE = re.compile(rf"AWS4-HMAC-SHA256 Credential=([^/\s]+)/\d{{8}}/({REGION_PATTERN})/[\w-]+/aws4_request")
_BEDROCK_CALL_PATH = re.compile(r"/model/(.+)/invoke(?:-with-response-stream)?$")
_VERTEX_CALL_PATH = re.compile(
    r"/locations/([^/]+)/publishers/anthropic/models/(?!count-tokens:)([^/:]+):(?:streamRawPredict|rawPredict)$"
)


class SignatureScope(NamedTuple):
    access_key_id: str
    region: str


def has_aws_signature(headers: Mapping[str, str]) -> bool:
    return headers.get("authorization", "").startswith(SIGV4_SCHEME)


def parse_signature_scope(headers: Mapping[str, str]) -> SignatureScope | None:
    """Return the access key id and the region of the SigV4 signature in `headers`, or None without a valid one."""
    match = _SIGNATURE_SCOPE.match(headers.get("authorization", ""))
    return SignatureScope(match[1], match[2]) if match else None


class EventStreamReader:
    """Decodes the chunks of an AWS event stream into Messages events."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer

        self._buffer = EventStreamBuffer()

    def feed_chunk(self, chunk: bytes) -> list[Json]:
        """Return the events of the frames that `chunk` completes. An exception frame becomes an error event."""
        self._buffer.add_data(chunk)
        events = []
        for frame in self._buffer:
            payload = rawjson.decode_json(frame.payload or b"{}")
            if frame.headers.get(":message-type") != "event":
                message = payload.get("message") or frame.headers.get(":error-message", "")
                events.append({"type": "error", "error": {"message": message or frame.headers.get(":exception-type")}})
            elif "bytes" in payload:
                events.append(rawjson.decode_json(base64.b64decode(payload["bytes"])))
        return events


def _parse_bedrock_request(body: bytes) -> Request:
    # This runs on a worker thread. On the event loop, the import would stall other clients' streams.
    importlib.import_module("botocore.eventstream")
    return anthropic.parse_request(body)


def _parse_bedrock_model(path: str) -> str:
    match = _BEDROCK_CALL_PATH.search(path.partition("?")[0])
    return unquote(match[1]) if match else ""


def _matches_bedrock_path(path: str) -> bool:
    """Return True for a call of a Claude model, or of an ARN, which may be one."""
    model = _parse_bedrock_model(path)
    return "claude" in model or model.startswith("arn:")


def _parse_vertex_model(path: str) -> str:
    """Return the model in `path`. Its location is included unless that is `global`, since it changes the price."""
    match = _VERTEX_CALL_PATH.search(unquote(path.partition("?")[0]))
    if not match:
        return ""
    location, model = match.groups()
    return model if location == "global" else f"locations/{location}/{model}"


def _build_bedrock_error_body(status: int, message: str) -> Json:
    return {"message": message}


BEDROCK_API = Api(
    "bedrock",
    _matches_bedrock_path,
    _parse_bedrock_request,
    anthropic.MessagesResponse,
    _build_bedrock_error_body,
    _parse_bedrock_model,
)
VERTEX_API = Api(
    "vertex",
    lambda path: bool(_parse_vertex_model(path)),
    anthropic.parse_request,
    anthropic.MessagesResponse,
    gemini.build_error_body,
    _parse_vertex_model,
)
API_BY_CLOUD = {"bedrock": BEDROCK_API, "mantle": anthropic.API, "vertex": VERTEX_API, "foundry": anthropic.API}
