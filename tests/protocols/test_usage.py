"""A usage with a missing, null or invalid count is unknown as a whole, and the response is still parsed."""

import pytest

from squeezr_addons.protocols.anthropic import MessagesResponse
from squeezr_addons.protocols.gemini import GeminiResponse
from squeezr_addons.protocols.models import Usage
from squeezr_addons.protocols.openai_chat import ChatResponse, OllamaResponse
from squeezr_addons.protocols.openai_responses import ResponsesApiResponse

INVALID_COUNTS = ["many", "", "nan", True, -1, 10**12, float("inf"), [1], {}]
TEXT_MESSAGE = {"role": "assistant", "content": "Done."}
# The response class, a function from usage fields to an event, and the fields for 1,000 input and 50 output tokens.
CASES = {
    "anthropic": (
        MessagesResponse,
        lambda usage: {"type": "message", "content": [{"type": "text", "text": "Done."}], "usage": usage},
        {"input_tokens": 400, "output_tokens": 50, "cache_read_input_tokens": 600},
    ),
    "responses": (
        ResponsesApiResponse,
        lambda usage: {"output": [TEXT_MESSAGE], "usage": usage},
        {"input_tokens": 1000, "output_tokens": 50, "input_tokens_details": {"cached_tokens": 600}},
    ),
    "chat": (
        ChatResponse,
        lambda usage: {"choices": [{"message": TEXT_MESSAGE, "finish_reason": "stop"}], "usage": usage},
        {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 600}},
    ),
    "gemini": (
        GeminiResponse,
        lambda usage: {
            "candidates": [{"content": {"parts": [{"text": "Done."}]}, "finishReason": "STOP"}],
            "usageMetadata": usage,
        },
        {"promptTokenCount": 1000, "candidatesTokenCount": 50, "cachedContentTokenCount": 600},
    ),
    "ollama": (
        OllamaResponse,
        lambda usage: {"message": TEXT_MESSAGE, "done": True} | usage,
        {"prompt_eval_count": 1000, "eval_count": 50},
    ),
}


def read_usage(name, fields):
    response_class, build_event, _ = CASES[name]
    response = response_class()
    response.read_event(build_event(fields))
    assert [block.texts for block in response.blocks] == [("Done.",)]
    return response.usage


@pytest.mark.parametrize("name", CASES)
def test_missing_null_or_invalid_count_makes_usage_unknown(name):
    fields = CASES[name][2]
    input_key, output_key, *cache_keys = fields
    assert read_usage(name, fields).prompt_tokens == 1000
    assert read_usage(name, {output_key: 50} | {key: fields[key] for key in cache_keys}) == Usage()
    for key in (input_key, output_key):
        for value in [None, *INVALID_COUNTS]:
            assert read_usage(name, fields | {key: value}) == Usage(), (key, value)
    for key in cache_keys:
        assert read_usage(name, fields | {key: "many"}) == Usage()
        assert read_usage(name, fields | {key: None}).output == 50


@pytest.mark.parametrize(
    "final_usage",
    [None, {}, {"output_tokens": None}, {"output_tokens": 50, "iterations": [{"type": "compaction"}]}],
)
def test_stream_without_valid_final_counts_has_unknown_usage(final_usage):
    response = MessagesResponse()
    response.read_event({"type": "message_start", "message": {"usage": {"input_tokens": 1000, "output_tokens": 1}}})
    response.read_event({"type": "message_delta", "usage": final_usage})
    assert response.usage == Usage()
