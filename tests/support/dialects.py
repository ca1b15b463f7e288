"""Encodes one conversation, and a scripted model's responses, in the format of each API.

A conversation is a list of messages in the Messages API format. A response is a list of its content blocks.
"""

import json

from tests.support.model import normalize_content
from tests.support.upstream import MockResponse

PROMPT_TOKENS = 1200
CACHED_TOKENS = 1000
OUTPUT_TOKENS = 20
SCHEMA = {"type": "object", "properties": {}}


def get_text(content):
    return "\n".join(part.get("text", "") for part in normalize_content(content))


def _flatten_messages(messages):
    return [(message["role"], block) for message in messages for block in normalize_content(message["content"])]


def _map_tool_names(messages):
    return {block["id"]: block["name"] for _, block in _flatten_messages(messages) if block["type"] == "tool_use"}


def _build_function(name):
    return {"name": name, "description": "A tool.", "parameters": SCHEMA}


def _split_text_in_half(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def make_sse_response(events):
    chunks = [f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode() for event in events]
    return MockResponse(chunks, headers={"content-type": "text/event-stream"})


def make_json_response(body):
    return MockResponse(json.dumps(body).encode())


class ChatDialect:
    path = "/v1/chat/completions"
    headers = {"authorization": "Bearer sk-dummy"}

    def build_request(self, messages, tools=("Read", "Bash")):
        encoded = [{"role": "system", "content": "You write code."}]
        tool_names = _map_tool_names(messages)
        for message in messages:
            blocks = normalize_content(message["content"])
            if message["role"] == "assistant":
                encoded.append(self.encode_message(blocks))
            else:
                encoded += [
                    self.encode_result(block, tool_names)
                    if block["type"] == "tool_result"
                    else {"role": "user", "content": [block]}
                    for block in blocks
                ]
        functions = [{"type": "function", "function": _build_function(name)} for name in tools]
        return {"model": "gpt-4.1", "messages": encoded} | ({"tools": functions} if tools else {})

    def encode_message(self, blocks):
        calls = [self.encode_call(block) for block in blocks if block["type"] == "tool_use"]
        text = "".join(block.get("text", "") for block in blocks)
        return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})

    def encode_call(self, block):
        function = {"name": block["name"], "arguments": json.dumps(block["input"])}
        return {"id": block["id"], "type": "function", "function": function}

    def encode_result(self, block, tool_names):
        return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": block["content"]}

    def get_history(self, request):
        return request["messages"]

    def get_results(self, request):
        return [get_text(message["content"]) for message in request["messages"] if message["role"] == "tool"]

    def get_tool_names(self, request):
        return [tool["function"]["name"] for tool in request.get("tools", [])]

    def build_response(self, blocks, stream, response_id="reply_1"):
        message = self.encode_message(blocks)
        common_fields = {"id": response_id, "created": 1, "model": "gpt-4.1"}
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 0}
        usage["prompt_tokens_details"] = {"cached_tokens": CACHED_TOKENS}
        final_fields = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        if not stream:
            return make_json_response(
                common_fields
                | {"object": "chat.completion", "choices": [final_fields | {"message": message}], "usage": usage}
            )
        deltas = [{"role": "assistant", "content": half} for half in _split_text_in_half(message["content"])]
        for index, call in enumerate(message.get("tool_calls", [])):
            first, second = _split_text_in_half(call["function"]["arguments"])
            deltas.append(
                {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": first}}]}
            )
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
        choices = [*({"index": 0, "delta": delta} for delta in deltas), final_fields | {"delta": {}}]
        common_fields["object"] = "chat.completion.chunk"
        chunks = [common_fields | {"choices": [choice]} for choice in choices]
        return make_sse_response([*chunks, common_fields | {"choices": [], "usage": usage}, "[DONE]"])


class OllamaDialect(ChatDialect):
    """Calls have no ids, and their arguments are objects."""

    path = "/api/chat"
    headers = {}

    def build_request(self, messages, tools=("Read", "Bash")):
        request = super().build_request(messages, tools)
        request["messages"] = [message | {"content": get_text(message["content"])} for message in request["messages"]]
        return request | {"model": "qwen", "options": {"num_ctx": 1_000_000}}

    def encode_call(self, block):
        return {"function": {"name": block["name"], "arguments": block["input"]}}

    def encode_result(self, block, tool_names):
        return {"role": "tool", "tool_name": tool_names[block["tool_use_id"]], "content": block["content"]}

    def build_response(self, blocks, stream, response_id=""):
        final_fields = {"done": True, "prompt_eval_count": PROMPT_TOKENS, "eval_count": OUTPUT_TOKENS}
        if not stream:
            return make_json_response(final_fields | {"message": self.encode_message(blocks)})
        lines = [*({"message": self.encode_message([block]), "done": False} for block in blocks), final_fields]
        return MockResponse(
            [json.dumps(line).encode() + b"\n" for line in lines], headers={"content-type": "application/x-ndjson"}
        )


class ResponsesDialect:
    path = "/v1/responses"
    headers = ChatDialect.headers

    def build_request(self, messages, tools=("Read", "Bash")):
        items = [self.encode_item(role, block) for role, block in _flatten_messages(messages)]
        functions = [{"type": "function", **_build_function(name)} for name in tools]
        return {"model": "gpt-5.5", "instructions": "You write code.", "input": items, "tools": functions}

    def encode_item(self, role, block):
        match block:
            case {"type": "reasoning" | "compaction"}:
                return block
            case {"type": "tool_use", "input": {"input": str(text)}}:
                return {"type": "custom_tool_call", "call_id": block["id"], "name": block["name"], "input": text}
            case {"type": "tool_use"}:
                call = {"call_id": block["id"], "name": block["name"], "arguments": json.dumps(block["input"])}
                return {"type": "function_call", **call} | {key: block[key] for key in block.keys() & {"namespace"}}
            case {"type": "tool_result", "content": content}:
                output = content if isinstance(content, str) else [part | {"type": "input_text"} for part in content]
                return {"type": "function_call_output", "call_id": block["tool_use_id"], "output": output}
        part = {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}
        return {"type": "message", "role": role, "content": [part | {"text": block["text"]}]}

    def get_history(self, request):
        return request["input"]

    def get_results(self, request):
        return [get_text(item["output"]) for item in request["input"] if item.get("type", "").endswith("_call_output")]

    def get_tool_names(self, request):
        return [tool.get("name") for tool in request.get("tools", [])]

    def build_events(self, blocks, response_id):
        items = [self.encode_item("assistant", block) for block in blocks]
        items = [item | {"id": f"{response_id}_{index}", "status": "completed"} for index, item in enumerate(items)]
        usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": 1220}
        usage |= {"input_tokens_details": {"cached_tokens": CACHED_TOKENS}}
        response = {"id": response_id, "object": "response", "created_at": 1, "model": "gpt-5.5"}
        events = [{"type": "response.created", "response": response | {"status": "in_progress", "output": []}}]
        for index, item in enumerate(items):
            events.append({"type": "response.output_item.added", "output_index": index, "item": item})
            for part in item.get("content", []):
                delta = {"item_id": item["id"], "output_index": index, "content_index": 0, "delta": part["text"]}
                events.append({"type": "response.output_text.delta", **delta})
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        completed_response = response | {"status": "completed", "output": items, "usage": usage}
        return [*events, {"type": "response.completed", "response": completed_response}]

    def build_response(self, blocks, stream, response_id="reply_1"):
        events = self.build_events(blocks, response_id)
        return make_sse_response(events) if stream else make_json_response(events[-1]["response"])


class GeminiDialect:
    path = "/v1beta/models/gemini-3.1-pro:generateContent"
    headers = {"x-goog-api-key": "AIza-dummy"}

    def build_request(self, messages, tools=("Read", "Bash")):
        tool_names = _map_tool_names(messages)
        contents = [
            {
                "role": "model" if message["role"] == "assistant" else "user",
                "parts": [self.encode_part(block, tool_names) for block in normalize_content(message["content"])],
            }
            for message in messages
        ]
        return {"contents": contents, "tools": [{"functionDeclarations": list(map(_build_function, tools))}]}

    def encode_part(self, block, tool_names):
        if block["type"] == "tool_use":
            return {"functionCall": {"name": block["name"], "args": block["input"]}, "thoughtSignature": "c2ln"}
        if block["type"] == "tool_result":
            response = {"error" if block.get("is_error") else "output": get_text(block["content"])}
            return {"functionResponse": {"name": tool_names[block["tool_use_id"]], "response": response}}
        return {"text": block["text"]}

    def get_history(self, request):
        return request.get("request", request)["contents"]

    def get_results(self, request):
        parts = [part for content in self.get_history(request) for part in content["parts"]]
        responses = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
        return [response.get("output") or f"error: {response['error']}" for response in responses]

    def get_tool_names(self, request):
        tools = request.get("request", request).get("tools", [])
        return [function["name"] for tool in tools for function in tool.get("functionDeclarations", [])]

    def build_response(self, blocks, stream, response_id="reply_1"):
        usage = {"promptTokenCount": PROMPT_TOKENS, "cachedContentTokenCount": CACHED_TOKENS}
        usage |= {"candidatesTokenCount": OUTPUT_TOKENS - 5, "thoughtsTokenCount": 5}
        parts = [self.encode_part(block, {}) for block in blocks]
        if stream and "text" in parts[0]:
            parts[:1] = [{"text": half} for half in _split_text_in_half(parts[0]["text"])]
        chunks = [
            {
                "candidates": [{"content": {"role": "model", "parts": chunk_parts}, "index": 0}],
                "responseId": response_id,
            }
            for chunk_parts in ([[part] for part in parts] if stream else [parts])
        ]
        chunks[-1]["candidates"][0]["finishReason"] = "STOP"
        chunks[-1]["usageMetadata"] = usage
        if stream:
            return make_sse_response(map(self.wrap_chunk, chunks))
        return make_json_response(self.wrap_chunk(chunks[0]))

    def wrap_chunk(self, chunk):
        return chunk


class CodeAssistDialect(GeminiDialect):
    path = "/v1internal:generateContent"
    headers = {"authorization": "Bearer ya29.dummy"}

    def build_request(self, messages, tools=("Read", "Bash")):
        return {"model": "gemini-3.1-pro", "project": "p", "request": super().build_request(messages, tools)}

    def wrap_chunk(self, chunk):
        return {"response": chunk, "traceId": "t"}


DIALECTS = {
    "chat": ChatDialect(),
    "responses": ResponsesDialect(),
    "gemini": GeminiDialect(),
    "code-assist": CodeAssistDialect(),
    "ollama": OllamaDialect(),
}
