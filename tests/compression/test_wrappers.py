import json

import pytest

from squeezr_addons.compression.wrappers import unwrap_output
from tests.support.chat import make_source_lines

BODY = 'first "line" é\n\tsecond line'
RESULT = {"chunk_id": "b4", "wall_time_seconds": 0.1, "exit_code": 2, "output": BODY}


def encode_compact_json(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize(
    ("header", "footer", "exit_code"),
    [
        ("<untrusted_context>\nOutput: ", "\nProcess Group PGID: 7\n</untrusted_context>", 0),
        ("<untrusted_context>\nOutput: ", "\nExit Code: 3\nProcess Group PGID: 7\n</untrusted_context>", 3),
        ("<untrusted_context>\nOutput: ", "\nSignal: 9\nProcess Group PGID: 7\n</untrusted_context>", None),
        ("<untrusted_context>\n", "\n</untrusted_context>", None),
        ("Command: ls\nDirectory: (root)\nOutput: ", "\nError: (none)\nExit Code: 1\nProcess Group PGID: 8", 1),
        ("Chunk ID: 1f\nWall time: 0.1 seconds\nProcess exited with code 4\nOutput:\n", "", 4),
        ("I ran this command:\n\nmake\n\nAnd got this output:\n\n", "", None),
        ("", "\n\n<system-reminder>\n9 tokens left\n</system-reminder>", None),
        ("Exit code 5\n", "", 5),
    ],
)
def test_unwrap_output_separates_body_from_wrapper(header, footer, exit_code):
    unwrapped = unwrap_output(header + BODY + footer)
    assert (unwrapped.body, unwrapped.exit_code, unwrapped.wrap_body("new")) == (
        BODY,
        exit_code,
        f"{header}new{footer}",
    )


@pytest.mark.parametrize(
    "value",
    [RESULT, {"index": 1} | RESULT, {"status": "fulfilled", "value": RESULT}, {"output": BODY, "metadata": RESULT}],
)
def test_json_output_is_unescaped_and_round_trips(value):
    unwrapped = unwrap_output(encode_compact_json(value))
    sent = unwrapped.wrap_body(unwrapped.body)
    reparsed = unwrap_output(sent)
    assert (unwrapped.body, unwrapped.exit_code, reparsed.body, reparsed.exit_code) == (BODY, 2, BODY, 2)
    assert '"chunk_id":"b4"' in sent


@pytest.mark.parametrize(
    "text", ["Output: a file that starts so\nmore", encode_compact_json(RESULT)[:-5], '{"output":"x"}']
)
def test_incomplete_wrapper_is_not_unwrapped(text):
    assert unwrap_output(text).body == text


@pytest.mark.parametrize(("escaped", "expected"), [("a\\n…9 tokens", "a\n…9 tokens"), ("a\\u00…9", "a\\u00…9")])
def test_truncated_json_output_is_unescaped(escaped, expected):
    notice = "Warning: truncated output (original token count: 99)\nTotal output lines: 1\n\n"
    text = notice + encode_compact_json(RESULT | {"output": "BODY"}).replace("BODY", escaped)
    unwrapped = unwrap_output(text)
    sent = unwrapped.wrap_body(unwrapped.body)
    assert (unwrapped.body, unwrapped.exit_code) == (expected, 2)
    assert sent.startswith(notice)
    assert unwrap_output(sent).body == expected
    assert unwrap_output(text, can_be_truncated=False).body == text


def test_file_containing_codex_json_is_unchanged(chat):
    text = encode_compact_json(RESULT | {"output": "\n".join(f'"{line}"' for line in make_source_lines(50))})
    assert chat.run_command("cat fixture.json", text) == text
