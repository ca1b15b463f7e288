"""Every API is parsed into the same types, so most tests here run for all of them."""

import json

import pytest

from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols import gemini, openai_responses, pasted_files
from squeezr_addons.protocols.bodies import EventReader
from squeezr_addons.protocols.models import BlockKind
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.store.store import Store
from tests.support.chat import extract_original_id, make_policy, make_source_lines
from tests.support.dialects import CACHED_TOKENS, DIALECTS, OUTPUT_TOKENS, PROMPT_TOKENS
from tests.support.model import make_text_block, make_tool_call

FILE_TEXT = "\n".join(f"{line}  # é日本" for line in make_source_lines(80))
FIRST_MESSAGES = [{"role": "user", "content": "Fix it."}]

parametrize_dialects = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


def build_tool_exchange(*calls_and_outputs):
    """Return an assistant message with the given calls, and a user message with their results."""
    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "content": output} for call, output in calls_and_outputs
    ]
    return [
        {"role": "assistant", "content": [call for call, _ in calls_and_outputs]},
        {"role": "user", "content": results},
    ]


def make_cat_call_and_output(call_id):
    return make_tool_call(call_id, "Bash", command="cat a.py"), FILE_TEXT


@pytest.fixture
def send_request():
    engine = Engine(Store(None))

    def send_request(dialect, request, mode="lossless"):
        body = json.dumps(dialect.build_request(request) if isinstance(request, list) else request).encode()
        turn = engine.prepare_turn(find_api(dialect.path).parse_request(body), make_policy(mode=mode))
        turn.record_completion()
        return json.loads(turn.render_body() or body)

    return send_request


@parametrize_dialects
def test_reread_becomes_a_back_reference_and_history_is_append_only(send_request, dialect):
    messages = FIRST_MESSAGES
    sent = [send_request(dialect, FIRST_MESSAGES)]
    for call_id in "ab":
        messages = messages + build_tool_exchange(make_cat_call_and_output(call_id))
        sent.append(send_request(dialect, messages))
    sent.append(
        send_request(
            dialect, [*messages, {"role": "assistant", "content": [make_text_block("Done.")]}, *FIRST_MESSAGES]
        )
    )
    first, second = dialect.get_results(sent[-1])
    assert first == FILE_TEXT
    assert second.startswith("[squeezr: ")
    assert len(second) < 200
    for request in sent:
        assert dialect.get_history(sent[-1])[: len(dialect.get_history(request))] == dialect.get_history(request)
        assert dialect.get_tool_names(request) == ["Read", "Bash", "squeezr_expand"]


@parametrize_dialects
def test_parallel_results_are_paired_with_their_calls(send_request, dialect):
    colored_output = "\n".join(f"\x1b[32m{line}\x1b[0m" for line in make_source_lines(30))
    calls_and_outputs = (
        (make_tool_call("a", "Bash", command="make"), colored_output),
        (make_tool_call("b", "Bash", command="cat a.txt"), colored_output.upper()),
    )
    assert dialect.get_results(send_request(dialect, FIRST_MESSAGES + build_tool_exchange(*calls_and_outputs))) == [
        "\n".join(make_source_lines(30)),
        colored_output.upper(),
    ]


@parametrize_dialects
def test_original_replaces_a_failed_expand_result(send_request, dialect):
    messages = FIRST_MESSAGES + build_tool_exchange(make_cat_call_and_output("a"))
    send_request(dialect, messages)
    messages += build_tool_exchange(make_cat_call_and_output("b"))
    back_reference = dialect.get_results(send_request(dialect, messages))[-1]
    messages += build_tool_exchange(
        (make_tool_call("c", "squeezr_expand", id=extract_original_id(back_reference)), "no such tool")
    )
    messages[-1]["content"][0]["is_error"] = True
    sent = send_request(dialect, messages)
    assert dialect.get_results(sent)[-1].endswith(FILE_TEXT)
    assert "no such tool" not in json.dumps(sent)


@parametrize_dialects
def test_unknown_fields_are_kept_and_new_system_prompt_keeps_the_history(send_request, dialect):
    messages = FIRST_MESSAGES + build_tool_exchange(make_cat_call_and_output("a"))
    send_request(dialect, messages)
    messages += build_tool_exchange(make_cat_call_and_output("b"))
    before = send_request(dialect, messages)
    request = json.loads(json.dumps(dialect.build_request(messages)).replace("You write code.", "It is Tuesday."))
    after = send_request(dialect, request | {"novel": {"n": 2**70}})
    assert dialect.get_results(after) == dialect.get_results(before)
    assert after["novel"] == {"n": 2**70}


@parametrize_dialects
@pytest.mark.parametrize("stream", [True, False])
def test_response_blocks_match_their_resent_copies(dialect, stream):
    api = find_api(dialect.path)
    blocks = [
        make_text_block("Voilà, 日本."),
        make_cat_call_and_output("a")[0],
        make_tool_call("b", "Read", file_path="é.py"),
    ]
    mock_response = dialect.build_response(blocks, stream)
    response = api.create_response()
    body = mock_response.body if isinstance(mock_response.body, bytes) else b"".join(mock_response.body)
    reader = EventReader(mock_response.headers["content-type"], "")
    for chunk in [*(body[offset : offset + 7] for offset in range(0, len(body), 7)), b""]:
        for event in reader.feed_chunk(chunk):
            response.read_event(event)
    replayed = api.parse_request(
        json.dumps(dialect.build_request([*FIRST_MESSAGES, {"role": "assistant", "content": blocks}])).encode()
    )
    assert [block.identity for block in response.blocks] == [block.identity for block in replayed.blocks[-3:]]
    assert (response.usage.prompt_tokens, response.usage.output) == (PROMPT_TOKENS, OUTPUT_TOKENS)
    assert response.usage.cache_read == (0 if dialect is DIALECTS["ollama"] else CACHED_TOKENS)


@parametrize_dialects
def test_error_body_parses_as_a_provider_error(dialect):
    api = find_api(dialect.path)
    response = api.create_response()
    response.read_event(api.build_error_body(413, "too large"))
    assert response.error == "too large"


@pytest.mark.parametrize(
    "parameter", [{"truncation": "auto"}, {"context_management": [{"type": "compaction"}]}, {"conversation": "conv_1"}]
)
def test_server_side_truncation_disables_back_references(send_request, parameter):
    dialect = DIALECTS["responses"]
    messages = FIRST_MESSAGES + build_tool_exchange(make_cat_call_and_output("a"))
    send_request(dialect, dialect.build_request(messages) | parameter)
    sent = send_request(
        dialect, dialect.build_request(messages + build_tool_exchange(make_cat_call_and_output("b"))) | parameter
    )
    assert dialect.get_results(sent) == [FILE_TEXT, FILE_TEXT]


def test_string_input_is_supported(send_request):
    sent = send_request(DIALECTS["responses"], DIALECTS["responses"].build_request([]) | {"input": "Héllo"})
    assert sent["input"] == "Héllo"
    assert sent["tools"][-1]["strict"] is False


@pytest.mark.parametrize("namespace", ["mcp__squeezr", "mcp__other"])
def test_codex_script_output_is_sampled_only_with_the_expand_tool(send_request, namespace):
    dialect = DIALECTS["responses"]
    output = "\n".join(f"row {number}" for number in range(5000))
    parts = [make_text_block("Script completed\nWall time 0.1 seconds\nOutput:\n"), make_text_block(output)]
    script = make_tool_call("a", "exec", input='text((await tools.exec_command({cmd: "journalctl"})).output)')
    namespace_message = {
        "role": "developer",
        "content": f"<tools>\nDeferred tool namespaces:\n- goals: x\n- {namespace}\n</tools>",
    }
    request = dialect.build_request(
        [namespace_message, *FIRST_MESSAGES, *build_tool_exchange((script, parts))], tools=()
    )
    assert (output in dialect.get_results(send_request(dialect, request, "normal"))[0]) is (namespace == "mcp__other")


def test_gemini_accepts_snake_case_and_a_result_without_an_id():
    call = {"function_call": {"id": "7", "name": "read", "args": {}}}
    result = {"function_response": {"name": "read", "response": {"result": "text", "size": 4}}}
    body = {"contents": [{"role": "model", "parts": [{"text": "hm", "thought": True}, call]}, {"parts": [result]}]}
    first, second = gemini.parse_request(json.dumps(body).encode()).blocks
    assert (first.kind, second.kind, second.call_id, second.texts) == (BlockKind.CALL, BlockKind.RESULT, "7", ("text",))
    assert (
        gemini.API.parse_model_from_path("/v1beta/models/gemini-4-neon:streamGenerateContent?alt=sse")
        == "gemini-4-neon"
    )


@pytest.mark.parametrize(
    ("text", "assistant_text", "command"),
    [
        ("I ran this command:\n\npytest -q\n\nAnd got this output:\n\n1 failed\n", "I see.", "pytest -q"),
        ("Output from make\nok\nOutput from cat a.py\nx\n", "Ok", "make\ncat a.py"),
        ("Output from make is below, please look\nok\n", "I see.", None),
        ("Help! I ran this command:\n\nmake\n\nAnd got this output:\n\nno\n", "Ok.", None),
        ("a.py\n```\nprint(1)\n```\n", "Ok.", None),
    ],
)
def test_only_aider_pasted_output_becomes_a_result(text, assistant_text, command):
    items = [{"role": "user", "content": text}, {"role": "assistant", "content": assistant_text}]
    first, second = pasted_files.convert_pasted_output(
        openai_responses.parse_request(json.dumps({"input": items}).encode()).blocks
    )
    assert (first.kind, first.arguments.get("command")) == (BlockKind.RESULT if command else BlockKind.PROMPT, command)
    assert second.is_from_model is not (assistant_text == "Ok")
