"""A scripted mock of Anthropic's Messages API that signs its thinking and verifies the signatures."""

import hashlib
import json

from tests.support.upstream import MockResponse

BINDING_ERROR = "Invalid `signature` in `thinking` block. The block is bound to a different conversation"


def normalize_content(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def flatten_request(request):
    """Return (role, block) pairs in prompt order, normalized as the provider's cache compares them."""
    blocks = [("tools", tool) for tool in request.get("tools") or [] if not tool.get("defer_loading")]
    blocks += [("system", block) for block in normalize_content(request.get("system"))]
    blocks += [
        (message["role"], block) for message in request["messages"] for block in normalize_content(message["content"])
    ]
    return [(role, _normalize_block(block)) for role, block in blocks]


def _normalize_block(block):
    block = {key: value for key, value in block.items() if key != "cache_control"}
    if block.get("type") == "tool_result":
        block["content"] = [_normalize_block(part) for part in normalize_content(block.get("content"))]
    return block


def is_extension_of(later, earlier):
    prefix = flatten_request(earlier)
    return flatten_request(later)[: len(prefix)] == prefix


def sign_request(request):
    """Return the signature for a response to `request`, and whether the signatures in `request` are valid."""
    digest = hashlib.sha256()
    is_valid = True
    for role, block in flatten_request(request):
        if block.get("type") == "thinking":
            is_valid &= block["signature"].partition(".")[0] == digest.hexdigest()
        else:
            digest.update(json.dumps([role, block], sort_keys=True).encode())
    return digest.hexdigest(), is_valid


def get_result_texts(request):
    """Return the text of each tool result, in order."""
    blocks = [block for _, block in flatten_request(request) if block.get("type") == "tool_result"]
    return ["\n".join(part.get("text", "") for part in block["content"]) for block in blocks]


def make_tool_call(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def make_text_block(text):
    return {"type": "text", "text": text}


class Model:
    """`script` takes a request and returns the response's content blocks, or a MockResponse."""

    def __init__(self, script=lambda request: [make_text_block("Done.")], thinking=True):
        self.script = script
        self.thinking = thinking
        self.requests = []
        self.rejected_requests = []

    def handle_request(self, received):
        path = received.path.partition("?")[0]
        if path.endswith("/count_tokens"):
            return MockResponse(json.dumps({"input_tokens": len(received.body) // 4}).encode())
        if not path.endswith("/v1/messages"):
            return make_error_response(404, "no such path")
        request = received.json
        self.requests.append(request)
        signature, is_valid = sign_request(request)
        if not is_valid:
            self.rejected_requests.append(request)
            return make_error_response(400, BINDING_ERROR)
        content = self.script(request)
        if isinstance(content, MockResponse):
            return content
        thinking_block = {"type": "thinking", "thinking": "", "signature": f"{signature}.{len(self.requests)}"}
        if self.thinking:
            content = [thinking_block, *content]
        message = {
            "id": f"msg_{len(self.requests)}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": len(received.body) // 4, "output_tokens": 20},
        }
        if request.get("stream"):
            return MockResponse(encode_stream(message), headers={"content-type": "text/event-stream"})
        return MockResponse(json.dumps(message).encode())


def make_error_response(status, message):
    body = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    return MockResponse(json.dumps(body).encode(), status)


def encode_stream(message):
    events = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(message["content"]):
        initial_fields, delta = {
            "text": ({"text": ""}, {"type": "text_delta", "text": block.get("text")}),
            "thinking": ({"signature": ""}, {"type": "signature_delta", "signature": block.get("signature")}),
            "tool_use": ({"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}),
        }[block["type"]]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | initial_fields},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 20}}, {"type": "message_stop"}]
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]
