"""Fields of the providers' SDK types that change what may be rewritten, or what a call cost."""

import json

import pytest

from squeezr_addons.conversation.engine import Engine
from squeezr_addons.pricing import get_rates
from squeezr_addons.protocols import anthropic, openai_responses
from squeezr_addons.protocols.models import Usage
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.store.store import Store
from tests.protocols.test_apis import FILE_TEXT, FIRST_MESSAGES, build_tool_exchange, make_cat_call_and_output
from tests.support.chat import make_policy


@pytest.fixture
def prepare_turn():
    engine = Engine(Store(None))
    return lambda api, **fields: engine.prepare_turn(
        api.parse_request(json.dumps({"model": "m"} | fields).encode()), make_policy()
    )


def parse_events(api, *events):
    response = api.create_response()
    for event in events:
        response.read_event(event)
    return response


@pytest.mark.parametrize("callers", [("direct", "direct"), ("direct", "code"), ("code", "direct")])
def test_programmatic_result_is_neither_rewritten_nor_referenced(prepare_turn, callers):
    messages = list(FIRST_MESSAGES)
    items = list(FIRST_MESSAGES)
    for call_id, caller in zip("ab", callers, strict=True):
        call = make_cat_call_and_output(call_id)[0]
        is_direct = caller == "direct"
        messages += build_tool_exchange(
            (call | {"caller": {"type": caller if is_direct else "code_execution_20260120"}}, FILE_TEXT)
        )
        function = {"call_id": call_id, "name": "Bash", "arguments": json.dumps(call["input"])}
        items += [
            {"type": "function_call", "caller": {"type": caller if is_direct else "program"}} | function,
            {"type": "function_call_output", "call_id": call_id, "output": FILE_TEXT},
        ]
        bodies = (
            prepare_turn(anthropic.API, messages=messages).render_body(),
            prepare_turn(openai_responses.API, input=items).render_body(),
        )
    assert [body is None for body in bodies] == ["code" in callers] * 2


@pytest.mark.parametrize("clear_at", ["never", "next_user_message"])
def test_cleared_system_message_is_never_referenced(prepare_turn, clear_at):
    skill = {"role": "system", "content": f"Base directory for this skill: /a\n{FILE_TEXT}"}
    messages = [
        *FIRST_MESSAGES,
        skill | {"clear_at": clear_at},
        {"role": "assistant", "content": "Ok."},
        *FIRST_MESSAGES,
        skill,
    ]
    assert (prepare_turn(anthropic.API, messages=messages).render_body() is None) is (clear_at != "never")


def test_added_or_removed_tool_is_referenced():
    added, removed = (
        {"type": f"tool_{change}", "tool": {"type": "tool_reference", "name": change}}
        for change in ("addition", "removal")
    )
    content = [added, {"type": "compaction", "content": "So far.", "tool_changes": [removed]}]
    request = anthropic.parse_request(
        json.dumps({"model": "m", "messages": [{"role": "system", "content": content}]}).encode()
    )
    assert [block.referenced_tools for block in request.blocks] == [("addition",), ("removal",)]


def parse_streamed_block(block, delta):
    return parse_events(
        anthropic.API,
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "usage": {"input_tokens": 5, "output_tokens": 9}},
    )


def test_streamed_compaction_block_matches_the_complete_block():
    complete_block = {"type": "compaction", "content": "So far.", "encrypted_content": None}
    (block,) = parse_streamed_block(
        complete_block | {"content": None}, complete_block | {"type": "compaction_delta"}
    ).blocks
    assert (
        block.identity
        == parse_events(anthropic.API, {"type": "message", "content": [complete_block]}).blocks[0].identity
    )


def test_truncated_tool_call_keeps_its_usage():
    assert (
        parse_streamed_block(
            make_cat_call_and_output("a")[0], {"type": "input_json_delta", "partial_json": '{"command": "ca'}
        ).usage.output
        == 9
    )


def test_openai_long_cache_writes_are_parsed_and_priced():
    details = {"cached_tokens": 10, "cache_write_tokens": 50, "cache_write_tokens_details": {"ttl_12h_tokens": 30}}
    response = {"usage": {"input_tokens": 100, "output_tokens": 1, "input_tokens_details": details}}
    assert parse_events(openai_responses.API, response).usage == Usage(40, 10, 20, 30, 1)
    rates = get_rates("gpt-6.3-astra", {})
    assert rates.write_long == pytest.approx(2.5 * rates.input)


def test_ollama_generate_request_is_unchanged_and_its_usage_is_parsed(prepare_turn):
    api = find_api("/api/generate")
    assert (
        prepare_turn(api, prompt=f"I ran this command:\n\nmake\n\nAnd got this output:\n\n{FILE_TEXT}").render_body()
        is None
    )
    response = parse_events(
        api, {"response": "Hi"}, {"response": "!", "done": True, "prompt_eval_count": 7, "eval_count": 2}
    )
    assert (response.blocks[0].texts, response.usage) == (("Hi!",), Usage(7, output=2))
