"""Compression of tool descriptions, the MCP server filter, and deduplication of skill texts and images."""

import json
import re

import pytest

from squeezr_addons.conversation import expand
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.line_index import LineIndex
from squeezr_addons.protocols import gemini
from squeezr_addons.store.store import Store
from tests.support import definitions
from tests.support.chat import Chat, extract_original_id, make_policy, make_tool
from tests.support.model import is_extension_of, make_text_block

FILLER = " ".join(f"The tool is good for the case numbered {n} of the many." for n in range(12))
DESCRIPTION = f"""Runs a query.

{FILLER} You must never drop a
table. Instead, rename it. {FILLER}

## Writes
Only write if one of these holds:
- the user asked for it
- it is a scratch database

{FILLER}"""


def send_description(chat, description):
    chat.policy = make_policy()
    chat.fields["tools"] = [make_tool("Query", description)]
    return chat.send_request()["tools"][0]["description"]


def test_description_keeps_ordering_rule(chat):
    compressed = send_description(
        chat, f"Runs a query.\n\n{FILLER} Back the table up first. {FILLER} The first row is a heading."
    )
    assert "Back the table up first." in compressed
    assert "first row" not in compressed


def test_description_keeps_rules_with_lists_and_headings(chat):
    compressed = send_description(chat, DESCRIPTION)
    assert compressed.split("\n")[:-1] == [
        "Runs a query.",
        "… You must never drop a",
        "table. Instead, rename it. …",
        "## Writes",
        "Only write if one of these holds:",
        "- the user asked for it",
        "- it is a scratch database",
        "…",
    ]
    assert chat.engine.store.originals.get_text(extract_original_id(compressed)) == DESCRIPTION


@pytest.mark.parametrize(
    "description",
    [
        f"Runs a script.\n\n{FILLER}\n\ndeclare const tools: {{ run(cmd: string): Promise<string> }};",
        f"Runs a query.\n\n{FILLER}\n\nArgs:\n    sql: the query",
        "Führt eine Abfrage aus.\n\n" + "Tabellen dürfen niemals gelöscht werden. " * 30,
    ],
)
def test_api_reference_or_non_english_description_is_unchanged(chat, description):
    assert send_description(chat, description) == description


@pytest.mark.real_client
@pytest.mark.parametrize("client", definitions.CLIENT_COMMANDS)
def test_real_definitions_are_compressed_by_a_quarter_and_keep_rules(client):
    tools = definitions.capture_tool_definitions(client)
    sent = definitions.rewrite_tool_definitions(tools)
    assert definitions.count_definition_tokens(sent) <= 0.75 * definitions.count_definition_tokens(tools)
    for before, after in zip(tools, sent, strict=False):
        assert before | {"description": ""} == after | {"description": ""}
        for sentence in re.split(r"(?<=[.!?])\s|\n", before["description"]):
            if re.search(r"\b(?:must|never|only|do not)\b", sentence, re.IGNORECASE):
                assert sentence.strip() in after["description"]


TOOLS = ["Read", "mcp__git-hub__issues", "mcp__git-hub__pulls", "mcp__slack__post", "mcp__squeezr__squeezr_expand"]


def list_sent_mcp_tools(chat, **options):
    chat.policy = make_policy(**options)
    chat.fields["tools"] += [make_tool(name) for name in TOOLS[1:] if make_tool(name) not in chat.fields["tools"]]
    return [definition["name"] for definition in chat.send_request()["tools"] if definition["name"].startswith("mcp__")]


@pytest.mark.parametrize("options", [{"mcp_block_servers": ("git-hub",)}, {"mcp_allow_servers": ("slack",)}])
def test_blocked_server_stays_removed_after_restart(chat, options):
    assert list_sent_mcp_tools(chat, **options) == TOOLS[3:]
    chat.add_user_turn()
    chat.restart_engine()
    assert list_sent_mcp_tools(chat) == TOOLS[3:]
    assert is_extension_of(chat.sent[-1], chat.sent[0])


def test_used_server_keeps_tools_added_later(chat):
    chat.fields["tools"].append(make_tool(TOOLS[1]))
    chat.add_tool_call(TOOLS[1], {}, "No issues.")
    assert list_sent_mcp_tools(chat, mcp_block_servers=("git-hub", "slack")) == [*TOOLS[1:3], TOOLS[4]]


def test_mentioned_or_deferred_tool_is_kept(home):
    chat = Chat(home, "Use mcp__slack__post.")
    chat.fields["tools"].append(make_tool("mcp__git-hub__stars") | {"defer_loading": True})
    assert list_sent_mcp_tools(chat, mcp_block_servers=("git-hub", "slack")) == ["mcp__git-hub__stars", *TOOLS[3:]]


def test_removed_tool_is_restored_when_referenced(chat):
    assert TOOLS[3] not in list_sent_mcp_tools(chat, mcp_block_servers=("slack",))
    chat.add_tool_call("ToolSearch", {"query": "post"}, [{"type": "tool_reference", "tool_name": TOOLS[3]}])
    assert TOOLS[3] in list_sent_mcp_tools(chat, mcp_block_servers=("slack",))


def test_blocked_server_is_removed_from_gemini_declarations():
    declarations = [{"name": name, "description": "A tool."} for name in ("read_file", "mcp_slack_post", "glob")]
    body = {
        "contents": [{"role": "user", "parts": [{"text": "Hi."}]}],
        "tools": [{"functionDeclarations": declarations}],
    }
    policy = make_policy(mcp_block_servers=("slack",), can_handle_unknown_tool=False)
    sent = json.loads(
        Engine(Store(None)).prepare_turn(gemini.parse_request(json.dumps(body).encode()), policy).render_body()
    )
    assert sent["tools"] == [{"functionDeclarations": declarations[::2]}]


def test_system_blocks_are_deduplicated_except_the_first(chat):
    listing = f"Skills:\n- deploy: {FILLER}\n- review: Reviews code.\n- deploy: {FILLER}\n"
    chat.fields["system"] = [make_text_block(f"First. {listing}"), make_text_block(listing)]
    first, second = (block["text"] for block in chat.send_request()["system"])
    assert first == f"First. {listing}"
    assert second.count(FILLER) == 1
    assert "- review: Reviews code.\n[squeezr: " in second


@pytest.mark.parametrize(
    ("text", "copy_count"),
    [
        (f"Base directory for this skill: /skills/deploy\n\n{FILLER}", 1),
        (f"<system-reminder>These skills exist: {FILLER}</system-reminder>", 1),
        (f"<system-reminder>These skills exist: {FILLER}</system-reminder> And fix the bug.", 2),
        (f"Write a skill. {FILLER}", 2),
    ],
)
def test_repeated_skill_text_is_deduplicated_but_user_text_is_not(chat, text, copy_count):
    chat.add_user_turn(text)
    chat.add_user_turn(text)
    assert json.dumps(chat.send_request()).count(FILLER) == copy_count
    chat.add_user_turn()
    assert is_extension_of(chat.send_request(), chat.sent[-3])


def test_repeated_image_becomes_back_reference_unless_requested_again(chat):
    def send_screenshot(pixels):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": pixels * 30_000}}
        chat.add_tool_call("screenshot", {}, [make_text_block("Taken."), image])
        return chat.send_request()["messages"][-1]["content"][0]["content"][1]

    assert [send_screenshot(pixels)["type"] for pixels in "AB"] == ["image", "image"]
    description = "the same 22 KB image as in the earlier screenshot result, with 1 other image result since"
    marker_block = send_screenshot("A")
    assert marker_block == make_text_block(f"[squeezr: {description}; id {extract_original_id(marker_block['text'])}]")
    arguments = {"id": extract_original_id(marker_block["text"])}
    assert expand.get_original_image(chat.engine.store.originals, arguments) == ("image/png", "A" * 30_000)
    assert "shows it when repeated" in chat.send_tool_result("squeezr_expand", arguments, "No such tool", is_error=True)
    assert send_screenshot("A")["type"] == "image"
    assert all(map(is_extension_of, chat.sent[1:], chat.sent))


def test_line_index_size_includes_images(chat):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 30_000}}
    chat.add_tool_call("screenshot", {}, [image])
    chat.send_request()
    line_index = LineIndex()
    line_index.index_blocks(chat.turn.history, len(chat.turn.history.blocks))
    assert line_index.size_bytes > 30_000
    line_index.index_blocks(chat.turn.history, 0)
    assert line_index.size_bytes == 0
