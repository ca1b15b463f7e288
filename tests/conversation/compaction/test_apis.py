"""One compaction in the format of each API, also where the server holds the history."""

import json

import pytest

from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols import anthropic, openai_responses
from squeezr_addons.protocols.models import BlockKind
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.store.store import Store
from tests.support.chat import make_source_lines, make_tool
from tests.support.compaction import EXPAND_TOOL, MARKER, assert_valid_request, make_compaction_policy
from tests.support.dialects import DIALECTS
from tests.support.metered import FakeClock
from tests.support.model import make_text_block, make_tool_call

READ_COUNT = 14
PAUSE_SECONDS = 2 * 86_400
NAMESPACE_OFFER = "<tools>\nDeferred tool namespaces:\n- mcp__squeezr: originals\n</tools>"


def make_file(number):
    return "\n".join(make_source_lines(250, f"file{number}"))


class ApiSession:
    def __init__(self, api):
        self.api = api
        self.clock = FakeClock()
        self.engine = Engine(Store(None, self.clock))

    def send_request(self, request, response_body=None, **options):
        body = json.dumps(request).encode()
        turn = self.engine.prepare_turn(self.api.parse_request(body), make_compaction_policy(**options))
        sent = json.loads(turn.render_body() or body)
        response = self.api.create_response()
        if response_body:
            response.read_event(response_body)
        turn.record_response_blocks(response.blocks)
        turn.record_completion(response)
        return sent


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_parallel_calls_are_compacted_into_a_valid_history(dialect):
    session = ApiSession(find_api(dialect.path))
    messages = [{"role": "user", "content": "Fix it."}]
    tools = ("Bash", "Skill", EXPAND_TOOL)
    for number in range(READ_COUNT):
        calls = [
            make_tool_call(f"a{number}", "Bash", command=f"cat file{number}.py"),
            make_tool_call(f"b{number}", "Skill" if number == 6 else "Bash", command=f"true {number}"),
        ]
        outputs = zip(calls, [make_file(number), f"done {number}"], strict=True)
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": text} for call, text in outputs]
        messages += [
            {"role": "assistant", "content": [make_text_block(f"Step {number}."), *calls]},
            {"role": "user", "content": results},
        ]
        session.send_request(dialect.build_request(messages, tools))
    messages += [{"role": "assistant", "content": [make_text_block("Done.")]}, {"role": "user", "content": "Next."}]
    session.clock.now += PAUSE_SECONDS
    sent = session.send_request(dialect.build_request(messages, tools))

    blocks = session.api.parse_request(json.dumps(sent).encode()).blocks
    calls = [block for block in blocks if block.kind is BlockKind.CALL]
    results = [block for block in blocks if block.kind is BlockKind.RESULT]
    assert [call.name for call in calls[:3]] == [EXPAND_TOOL, "Skill", EXPAND_TOOL]
    assert [result.call_id for result in results] == [call.call_id for call in calls]
    assert f"id {calls[0].arguments['id']}." in results[0].texts[0]
    assert "note: Step 0.\n1 Bash cat file0.py" in results[0].texts[0]
    assert results[1].texts == ("done 6",)
    assert [block.texts[0] for block in blocks[-2:]] == ["Done.", "Next."]
    assert "file0_1" not in json.dumps(sent)


@pytest.mark.parametrize("uses_scripts", [True, False])
def test_responses_continuation_sends_the_compacted_history_once(uses_scripts):
    session = ApiSession(openai_responses.API)
    base = {"type": "response.create", "model": "gpt-6.3-astra", "store": False}
    request = base | {"input": [{"role": "developer", "content": NAMESPACE_OFFER}, {"role": "user", "content": "Fix."}]}
    for number in range(READ_COUNT + 1):
        arguments = json.dumps({"cmd": f"cat file{number}.py"})
        item = {"type": "function_call", "name": "exec_command", "arguments": arguments}
        output = {"type": "function_call_output", "output": make_file(number)}
        if uses_scripts:
            item = {"type": "custom_tool_call", "name": "exec", "input": f"text(await tools.exec_command({arguments}))"}
            texts = ["Script completed\nOutput:\n", make_file(number), "second text"]
            output = {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": t} for t in texts]}
        item |= {"id": f"fc_{number}", "call_id": f"call_{number}"}
        output |= {"call_id": f"call_{number}"}
        if number == READ_COUNT:
            item = {"type": "message", "id": "msg_1", "role": "assistant", "content": "Done."}
            output = {"role": "user", "content": "Next."}
        reasoning = {"type": "reasoning", "id": f"rs_{number}", "encrypted_content": f"secret{number}"}
        session.send_request(request, {"id": f"resp_{number}", "output": [reasoning, item]})
        request = base | {"previous_response_id": f"resp_{number}", "input": [output]}
    session.clock.now += PAUSE_SECONDS
    sent = session.send_request(request, {"id": "resp_last", "output": [item | {"content": "Done again."}]})

    assert "previous_response_id" not in sent
    assert not any("id" in item or item.get("type") == "reasoning" for item in sent["input"])
    index_call, index = sent["input"][2:4]
    assert index["type"] == index_call["type"] + "_output"
    assert index["output"].startswith("[squeezr: index of")
    if uses_scripts:
        assert index_call["input"].startswith('text(await tools.mcp__squeezr__squeezr_expand({"id":"')
    else:
        assert (index_call["namespace"], index_call["name"]) == ("mcp__squeezr", "squeezr_expand")
    assert sent["input"][-1] == output
    continuation = base | {"previous_response_id": "resp_last", "input": [{"role": "user", "content": "More."}]}
    assert session.send_request(continuation) == continuation


def test_anthropic_thread_is_created_again_with_the_compacted_history():
    session = ApiSession(anthropic.API)
    inherited = {"system": "You write code.", "tools": [make_tool("Bash"), make_tool(EXPAND_TOOL)]}
    request = {"model": "claude-opus-5-5", "thread": {"type": "create"}, **inherited}
    content = make_text_block("Fix it.")
    for number in range(READ_COUNT + 1):
        request["messages"] = [{"role": "user", "content": [content | {"cache_control": MARKER}]}]
        block = make_tool_call(f"t{number}", "Bash", command=f"cat file{number}.py")
        content = {"type": "tool_result", "tool_use_id": block["id"], "content": make_file(number)}
        thinking = {"type": "thinking", "thinking": "", "signature": f"signature{number}"}
        blocks = [thinking, make_text_block("Done.") if number == READ_COUNT else block]
        session.send_request(request, {"type": "message", "id": f"msg_{number}", "content": blocks})
        request = {"model": "claude-opus-5-5", "thread": {"type": "continue", "previous_message_id": f"msg_{number}"}}
    session.clock.now += PAUSE_SECONDS
    sent = session.send_request(request | {"messages": [{"role": "user", "content": "Next."}]})

    assert_valid_request(sent)
    assert sent["thread"] == {"type": "create"}
    assert {key: sent[key] for key in inherited} == inherited
    assert sent["messages"][1]["content"][0]["name"] == EXPAND_TOOL
    assert sent["messages"][-1]["content"] == "Next."


def build_read_turn():
    """Return the messages of a prompt and READ_COUNT reads."""
    messages = [{"role": "user", "content": "Fix it."}]
    for number in range(READ_COUNT):
        call = make_tool_call(f"t{number}", "Bash", command=f"cat file{number}.py")
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": make_file(number)}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return messages


def send_two_turns(dialect, edit_history):
    """Return the history that is sent after a turn of reads and a pause. `edit_history` changes it in place first."""
    session = ApiSession(find_api(dialect.path))
    messages = build_read_turn()
    for added in ([], [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}]):
        request = dialect.build_request(messages + added, ("Bash", EXPAND_TOOL))
        edit_history(dialect.get_history(request))
        sent = session.send_request(request)
        session.clock.now += PAUSE_SECONDS
    return dialect.get_history(sent)


def test_roles_alternate_if_text_follows_a_removed_call():
    contents = send_two_turns(DIALECTS["gemini"], lambda contents: contents[5]["parts"].append({"text": "Reading."}))
    assert "file0_1" not in json.dumps(contents)
    assert [content["role"] for content in contents] == ["user", "model"] * (len(contents) // 2) + ["user"]


def test_server_tool_item_loses_its_id_with_its_reasoning():
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "cache"}}

    def add_search(items):
        items[1:1] = [{"type": "reasoning", "id": "rs_1"}, search | {"id": "ws_1"}]

    assert send_two_turns(DIALECTS["responses"], add_search)[1] == search


@pytest.mark.parametrize(
    ("fields", "is_compacted"),
    [
        ({"reasoning_details": [{"format": "anthropic-claude-v1", "signature": "c2ln"}]}, False),
        ({"reasoning_details": [{"format": "openai-responses-v1", "data": "c2ln"}]}, False),
        ({"thinking_blocks": [{"type": "thinking", "signature": "c2ln"}]}, False),
        ({"reasoning_details": [{"format": "google-gemini-v1", "data": "c2ln"}]}, True),
        ({"reasoning_details": [{"type": "reasoning.text", "text": "Unsigned."}]}, True),
    ],
)
def test_chat_history_with_signed_reasoning_is_not_compacted(fields, is_compacted):
    messages = send_two_turns(DIALECTS["chat"], lambda messages: messages[-2].update(fields))
    assert ("[squeezr: index of" in json.dumps(messages)) is is_compacted


@pytest.mark.parametrize(
    ("session_id", "call_id", "is_carried_over"), [("a", "1", True), ("b", "1", False), ("a", "2", False)]
)
def test_cleared_result_does_not_get_the_index_of_another_conversation(session_id, call_id, is_carried_over):
    dialect = DIALECTS["gemini"]
    session = ApiSession(find_api(dialect.path))
    messages = build_read_turn()
    messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}]
    request = dialect.build_request(messages, ("Bash", EXPAND_TOOL))
    first_call = request["contents"][1]["parts"][0]["functionCall"]
    first_result = request["contents"][2]["parts"][0]["functionResponse"]
    first_call["id"] = first_result["id"] = "1"
    session.send_request(request | {"contents": request["contents"][:-2]}, session_id="a")
    session.clock.now += PAUSE_SECONDS
    assert "index of" in json.dumps(session.send_request(request, session_id="a"))

    first_call["id"] = first_result["id"] = call_id
    first_result["response"]["output"] = "<tool_output_masked>"
    assert ("index of" in json.dumps(session.send_request(request, session_id=session_id))) is is_carried_over
