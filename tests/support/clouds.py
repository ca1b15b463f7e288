"""A mock of Bedrock, Mantle, Vertex AI and Foundry in front of a Messages mock, and a loopback-only test runner."""

import base64
import hashlib
import hmac
import json
import os
import re
import socket
import struct
import subprocess
import sys
import zlib
from dataclasses import replace
from urllib.parse import quote, unquote

import pytest

from tests.support.tools import ROOT
from tests.support.upstream import MockResponse

AWS_VARIABLES = {"AWS_ACCESS_KEY_ID": "AKIDDUMMY", "AWS_SECRET_ACCESS_KEY": "dummy-secret", "AWS_REGION": "eu-west-1"}
NO_METADATA_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "METADATA_SERVER_DETECTION": "none",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
EVENT_STREAM = "application/vnd.amazon.eventstream"
_AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=AKIDDUMMY/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)")


def run_in_loopback_namespace(request):
    """Run the test of `request` again in a network namespace with only loopback. Return False if already in one."""
    if [name for _, name in socket.if_nameindex()] == ["lo"] or "TEST_IN_NAMESPACE" in os.environ:
        return False
    if sys.platform != "linux" or subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("this test needs an unprivileged network namespace")
    command = ["unshare", "-rn", "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"]
    command += [sys.executable, "-m", "pytest", "-q", "-m", "real_client", request.node.nodeid]
    command += ["--basetemp", str(request.getfixturevalue("tmp_path") / "n"), "-p", "no:cacheprovider"]
    environment = os.environ | {"TEST_IN_NAMESPACE": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return True


def verify_signature(received, service):
    """Return True if `received` has a valid SigV4 signature for `service`. This does not use botocore."""
    match = _AUTHORIZATION.fullmatch(received.headers.get("authorization", ""))
    if not match:
        return False
    scope, signed_names, signature = match.groups()
    names = signed_names.split(";")
    required_names = {"host", *(name for name in received.headers if name.startswith("x-amz-"))}
    if scope.split("/")[1:3] != [AWS_VARIABLES["AWS_REGION"], service] or not required_names <= set(names):
        return False
    path, _, query = received.path.partition("?")
    canonical_parts = [received.method, quote(path), "&".join(sorted(query.split("&")))]
    canonical_parts += [f"{name}:{received.headers[name]}" for name in names]
    canonical_parts += ["", signed_names, hashlib.sha256(received.body).hexdigest()]
    request_hash = hashlib.sha256("\n".join(canonical_parts).encode()).hexdigest()
    key = f"AWS4{AWS_VARIABLES['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{received.headers['x-amz-date']}\n{scope}\n{request_hash}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def encode_frame(payload, headers):
    encoded_headers = b""
    for name, value in headers.items():
        encoded_headers += bytes([len(name)]) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
    prelude = struct.pack("!II", 16 + len(encoded_headers) + len(payload), len(encoded_headers))
    frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + encoded_headers + payload
    return frame + struct.pack("!I", zlib.crc32(frame))


def encode_event_frame(sse_event):
    payload = json.dumps({"bytes": base64.b64encode(sse_event.partition(b"data: ")[2].strip()).decode()})
    headers = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}
    return encode_frame(payload.encode(), headers)


class MockCloud:
    """Serves one cloud's paths from `handle_messages`. Without a `token`, it requires an AWS signature."""

    def __init__(self, cloud, handle_messages, token=""):
        self.cloud = cloud
        self.token = token
        self.errors = []
        self.response_bodies = []
        self._handle_messages = handle_messages

    def handle_request(self, received):
        if self.token:
            credential = received.headers.get("x-api-key") or received.headers.get("authorization", "")
            is_authenticated = credential.removeprefix("Bearer ") == self.token
        else:
            is_authenticated = verify_signature(received, "bedrock-mantle" if self.cloud == "mantle" else "bedrock")
        if not is_authenticated:
            return self._reject_request(403, f"invalid credentials for {received.path}")
        path = received.path.partition("?")[0]
        if self.cloud == "bedrock":
            return self._handle_bedrock(received, path)
        if self.cloud == "vertex":
            match = re.fullmatch(r"/v1/projects/p/locations/us-east5/publishers/anthropic/models/(.+):\w+", path)
            if match and match[1] == "count-tokens":
                return MockResponse(b'{"input_tokens": 1000}')
            return self._call_model(received, match[1]) if match else self._reject_request(404, path)
        if not path.startswith("/anthropic/v1/messages"):
            return self._reject_request(404, path)
        return self._handle_messages(received)

    def _handle_bedrock(self, received, path):
        if path == "/inference-profiles":
            return MockResponse(b'{"inferenceProfileSummaries": []}')
        match = re.fullmatch(r"/model/([^/]+)/(invoke|invoke-with-response-stream|count-tokens)", path)
        if not match:
            return self._reject_request(404, path)
        if match[2] == "count-tokens":
            return MockResponse(b'{"inputTokens": 1000}')
        response = self._call_model(received, unquote(match[1]), stream=match[2] != "invoke")
        if response.status != 200:
            error = json.loads(response.body)
            return MockResponse(json.dumps({"message": error.get("error", error)["message"]}).encode(), response.status)
        if match[2] == "invoke":
            return response
        body = b"".join(map(encode_event_frame, response.body))
        self.response_bodies.append(body)
        chunks = [body[index : index + 173] for index in range(0, len(body), 173)]  # not at frame boundaries
        return MockResponse(chunks, headers={"content-type": EVENT_STREAM})

    def _call_model(self, received, model, **fields):
        request = received.json
        if "anthropic_version" not in request or request.keys() & {"model", *fields}:
            return self._reject_request(400, f"invalid fields: {sorted(request)}")
        body = json.dumps(request | fields | {"model": model}).encode()
        return self._handle_messages(replace(received, path="/v1/messages", body=body))

    def _reject_request(self, status, message):
        self.errors.append(message)
        return MockResponse(json.dumps({"message": message}).encode(), status)
