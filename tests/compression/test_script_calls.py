import pytest

from squeezr_addons.compression.tool_calls import classify_call_or_script, find_source_call
from squeezr_addons.conversation.expand import is_expand_call

PYTEST_CALL = 'tools.exec_command({cmd: "pytest -q", max_output_tokens: 900})'
READ_CALL = "tools.exec_command({'cmd': `cat a.py`})"
EXPAND_CALL = 'tools.mcp__squeezr__squeezr_expand({id: "42"})'


def find_source_calls(script, part_count=2, text=""):
    script_call = classify_call_or_script("exec", {"input": script})
    return [find_source_call(script_call, (index, part_count), [text]) for index in range(max(part_count, 1))]


@pytest.mark.parametrize(
    "script",
    [
        f"text(await {PYTEST_CALL}); text(await {READ_CALL})",
        f"// @exec: tools.other()\nconst a = await {PYTEST_CALL};\ntext(a.output);\n"
        f"const b = await {READ_CALL}; text(b)",
        f"const all = await Promise.allSettled([{PYTEST_CALL}, {READ_CALL}]); for (const one of all) text(one)",
    ],
)
def test_ordered_script_output_maps_to_its_steps(script):
    assert [(call.command, call.is_exact) for call in find_source_calls(script)] == [
        ("pytest -q", False),
        ("cat a.py", True),
    ]


@pytest.mark.parametrize(
    ("script", "part_count"),
    [
        (f"const a = await {PYTEST_CALL}, b = await {READ_CALL}; text(b); text(a)", 2),
        (f"(await Promise.all([{PYTEST_CALL}, {READ_CALL}])).reverse().forEach(text)", 2),
        (f"text(await {PYTEST_CALL}); text(await {READ_CALL})", 3),
        (f"text(await {PYTEST_CALL}); text(await {READ_CALL})", 0),
        ("for (const cmd of list) text(await tools.exec_command({cmd}))", 2),
        ("text(await tools.exec_command({cmd: `${verb} a.py`}))", 1),
        ('text(await tools.exec_command({cmd: "echo; " + more}))', 1),
        (f"await {PYTEST_CALL}; text(load('file'))", 1),
        ("text('unfinished", 1),
    ],
)
def test_unattributable_script_output_is_exact(script, part_count):
    assert all(call.is_exact for call in find_source_calls(script, part_count))


def test_script_parser_decodes_escapes_and_patches():
    (call,) = find_source_calls(r'text(await tools.exec_command({cmd: "echo \"\u00e9\"\npwd"}))', 1)
    assert call.command == 'echo "é"\npwd'
    (call,) = find_source_calls(
        r'const p = "*** Begin Patch\n*** Update File: a.py\n"; text(await tools.apply_patch(p))', 1
    )
    assert call.edited_paths == ["a.py"]


def test_expand_result_in_script_is_never_compressed():
    assert [
        is_expand_call(call) for call in find_source_calls(f"text(await {PYTEST_CALL}); text(await {EXPAND_CALL})")
    ] == [False, True]
    assert all(
        map(
            is_expand_call,
            find_source_calls(f"const a = await {EXPAND_CALL}, b = await {PYTEST_CALL}; text(b); text(a)"),
        )
    )


def test_only_failed_expand_step_is_handled_by_proxy():
    script = f"text(await {EXPAND_CALL})"
    assert find_source_calls(script, 0, "Script error:\nTypeError")[0].arguments == {"id": "42"}
    assert find_source_calls(script, 1, "three lines that it picked")[0].tool == "exec_command"
