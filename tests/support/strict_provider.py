"""A mock of the Messages and Responses APIs that validates histories, bills a prompt cache and has a context window."""

import hashlib
import json
import time
from dataclasses import dataclass

from tests.support import model as anthropic
from tests.support.dialects import DIALECTS, make_json_response, make_sse_response
from tests.support.provider import Provider
from tests.support.upstream import MockResponse

_RESPONSES = DIALECTS["responses"]
_BYTES_PER_TOKEN = 4
_OUTPUT_TOKENS = 40
_TTL_SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 12 * 3600}
_MAX_CACHE_MARKERS = 4


@dataclass
class Exchange:
    """One request, with the history that the server holds prepended, and its bill."""

    request: dict
    prompt_tokens: int
    cached_tokens: int = 0
    is_too_long: bool = False


class StrictProvider(Provider):
    """`script` takes a request and returns content blocks. `violations` lists what a provider would refuse or drop."""

    def __init__(self, script, **options):
        super().__init__(**options)
        self.respond = script
        self.window_tokens = 1_000_000
        self.max_body_bytes = 32 << 20
        self.clock = time.monotonic
        self.ttl_seconds_by_name = dict(_TTL_SECONDS)
        self.exchanges = []
        self.violations = []
        self._expiry_by_prefix = {}

    def handle_request(self, received):
        path = received.path.partition("?")[0]
        if path.endswith("/count_tokens"):
            return make_json_response({"input_tokens": len(received.body) // _BYTES_PER_TOKEN})
        if len(received.body) > self.max_body_bytes:
            error = {"type": "request_too_large", "message": "Request exceeds the maximum size"}
            return MockResponse(json.dumps({"type": "error", "error": error}).encode(), 413)
        if path.endswith("/v1/messages"):
            return self._handle_messages(received.json)
        if received.method == "POST" and path.endswith("/responses"):
            events = self._handle_responses(received.json)
            if events[-1]["type"] == "error":
                return MockResponse(json.dumps({"error": events[-1]["error"]}).encode(), 400)
            if received.json.get("stream"):
                return make_sse_response(events)
            return make_json_response(events[-1]["response"])
        return super().handle_request(received)

    def _generate_frames(self, text):
        self.frames.append(text)
        return self._handle_responses(json.loads(text))

    def _handle_messages(self, request):
        signature, has_valid_signatures = anthropic.sign_request(request)
        ttl_names = _list_ttl_names(request)
        violation = _find_messages_violation(request, ttl_names) if has_valid_signatures else anthropic.BINDING_ERROR
        if violation:
            self.violations.append(violation)
            return anthropic.make_error_response(400, violation)
        exchange = self._bill_prompt(request, anthropic.flatten_request(request), next(iter(ttl_names), None))
        if exchange.is_too_long:
            message = f"prompt is too long: {exchange.prompt_tokens} tokens > {self.window_tokens} maximum"
            return anthropic.make_error_response(400, message)
        content = self.respond(request)
        if isinstance(content, MockResponse):
            return content
        new_tokens = exchange.prompt_tokens - exchange.cached_tokens
        usage = {
            "input_tokens": 0 if ttl_names else new_tokens,
            "cache_read_input_tokens": exchange.cached_tokens,
            "cache_creation_input_tokens": new_tokens if ttl_names else 0,
            "cache_creation": {f"ephemeral_{name}_input_tokens": new_tokens for name in ttl_names[:1]},
            "output_tokens": _OUTPUT_TOKENS,
        }
        thinking_block = {"type": "thinking", "thinking": "", "signature": f"{signature}.{len(self.exchanges)}"}
        message = {
            "id": f"msg_{len(self.exchanges)}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": [thinking_block, *content],
            "stop_reason": "tool_use" if content[-1]["type"] == "tool_use" else "end_turn",
            "stop_sequence": None,
            "usage": usage,
        }
        if request.get("stream"):
            return MockResponse(anthropic.encode_stream(message), headers={"content-type": "text/event-stream"})
        return make_json_response(message)

    def _handle_responses(self, request):
        """Return the events of the response to `request`."""
        earlier_items = self._history_by_response_id.get(request.get("previous_response_id"), [])
        request = request | {"input": earlier_items + request["input"]}
        response_id = f"resp_{len(self._history_by_response_id)}"
        self._history_by_response_id[response_id] = request["input"]
        if request.get("generate") is False:
            return _RESPONSES.build_events([], response_id)
        violation = _find_pairing_violation(request["input"])
        if violation:
            self.violations.append(violation)
            return [{"type": "error", "status": 400, "error": {"type": "invalid_request_error", "message": violation}}]
        ttl_name = request.get("prompt_cache_options", {}).get("ttl", "30m")
        parts = [request.get("tools"), *map(_normalize_item, request["input"])]
        exchange = self._bill_prompt(request, parts, ttl_name)
        if exchange.is_too_long:
            error = {"code": "context_length_exceeded", "message": "Your input exceeds the context window."}
            return [{"type": "response.failed", "response": {"id": response_id, "status": "failed", "error": error}}]
        signature, has_valid_signatures = _sign_items(request["input"])
        if not has_valid_signatures:
            self.violations.append("reasoning follows a changed prefix, and is dropped")
        blocks = [{"type": "compaction", "encrypted_content": f"summary.{response_id}"}]
        if request["input"][-1].get("type") != "compaction_trigger":
            reasoning = {"type": "reasoning", "summary": [], "encrypted_content": f"{signature}.{response_id}"}
            blocks = [reasoning, *self.respond(request)]
        events = _RESPONSES.build_events(blocks, response_id)
        response = events[-1]["response"]
        new_tokens = exchange.prompt_tokens - exchange.cached_tokens
        details = {"cached_tokens": exchange.cached_tokens, "cache_write_tokens": new_tokens}
        details["cache_write_tokens_details"] = {f"ttl_{ttl_name}_tokens": new_tokens}
        response["usage"] = {
            "input_tokens": exchange.prompt_tokens,
            "input_tokens_details": details,
            "output_tokens": _OUTPUT_TOKENS,
            "total_tokens": exchange.prompt_tokens + _OUTPUT_TOKENS,
        }
        if not has_valid_signatures:
            response["input_transformations"] = [{"type": "reasoning_dropped", "reason": "prefix_mismatch"}]
        self._history_by_response_id[response_id] = request["input"] + response["output"]
        return events

    def _bill_prompt(self, request, parts, ttl_name):
        """Record and return the exchange for a prompt of `parts`, and cache that prompt for `ttl_name`."""
        exchange = Exchange(request, 0)
        digest = hashlib.sha256()
        for part in parts:
            encoded = json.dumps(part, sort_keys=True).encode()
            digest.update(encoded)
            exchange.prompt_tokens += len(encoded) // _BYTES_PER_TOKEN
            if self._expiry_by_prefix.get(digest.digest(), 0) > self.clock():
                exchange.cached_tokens = exchange.prompt_tokens
        exchange.is_too_long = exchange.prompt_tokens > self.window_tokens
        if ttl_name and not exchange.is_too_long:
            self._expiry_by_prefix[digest.digest()] = self.clock() + self.ttl_seconds_by_name[ttl_name]
        self.exchanges.append(exchange)
        return exchange


def _list_ttl_names(request):
    """Return the TTL of each cache marker, in prompt order."""
    blocks = [*request.get("tools", []), *anthropic.normalize_content(request.get("system"))]
    blocks += [block for message in request["messages"] for block in anthropic.normalize_content(message["content"])]
    return [block["cache_control"].get("ttl", "5m") for block in [*blocks, request] if "cache_control" in block]


def _find_messages_violation(request, ttl_names):
    if len(ttl_names) > _MAX_CACHE_MARKERS or ttl_names != sorted(ttl_names):  # "1h" must precede "5m"
        return f"invalid cache markers: {ttl_names}"
    open_ids = []
    for message in request["messages"]:
        blocks = anthropic.normalize_content(message["content"])
        if not blocks and message["role"] != "system":
            return "a message is empty"
        result_ids = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        leading_ids = [block.get("tool_use_id", "") for block in blocks[: len(result_ids)]]
        if sorted(leading_ids) != sorted(open_ids):
            return f"the calls {open_ids} are followed by the results {leading_ids}"
        open_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
    return ""


def _find_pairing_violation(items):
    open_calls = set()
    for item in items:
        item_type = item.get("type", "message")
        if item_type.endswith("_call"):
            open_calls.add((f"{item_type}_output", item["call_id"]))
        elif item_type.endswith("_call_output"):
            if (item_type, item["call_id"]) not in open_calls:
                return f"No tool call found for {item_type} {item['call_id']}"
            open_calls.remove((item_type, item["call_id"]))
    return f"No tool output found for {sorted(open_calls)}" if open_calls else ""


def _normalize_item(item):
    """Return what the model sees of `item`. Clients add and drop the other fields."""
    keys = ("role", "call_id", "name", "arguments", "input", "output", "encrypted_content", "tools")
    texts = [part.get("text") for part in anthropic.normalize_content(item.get("content"))]
    return [texts, *map(item.get, keys)]


def _sign_items(items):
    """Return the signature for reasoning that follows `items`, and whether all reasoning in them is valid."""
    digest = hashlib.sha256()
    is_valid = True
    for item in items:
        if item.get("type") == "reasoning":
            is_valid &= item["encrypted_content"].partition(".")[0] == digest.hexdigest()
        else:
            digest.update(json.dumps(_normalize_item(item), sort_keys=True).encode())
    return digest.hexdigest(), is_valid
