"""Which old tool calls a compaction keeps whole."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from squeezr_addons.compression.lossy.excerpt import get_base_name
from squeezr_addons.compression.secrets import mask_credentials, mask_json_strings
from squeezr_addons.compression.tool_calls import CallInfo, classify_call_or_script
from squeezr_addons.compression.wrappers import UnwrappedOutput, extract_refusal_message, unwrap_output
from squeezr_addons.conversation.models import History
from squeezr_addons.protocols.models import Block, BlockKind

# Tools that carry the user's answers, an approved plan, instructions, memory or a subagent's report.
_PINNED_TOOL = re.compile(
    r"ask_?(?:user|followup)|question|user_?input|elicit|plan_?mode|skill|memor(?:y|ies)|agents?$|^task$"
    r"|codebase_investigator|attempt_completion|submit_and_exit|ux_verifier|sub_sessions?$|^(?:workflow|advisor)$"
    r"|^team_(?:task|run_task|await_runs|read_mailbox|plan_approval)$|^task_(?:create|update)$",
    re.IGNORECASE,
)
_TODO_LIST_TOOL = re.compile(r"(?:todo_?write|write_?todos|update_plan|update_todo_list)$", re.IGNORECASE)
# Copilot CLI keeps its to-do list in a database.
_TODO_QUERY = re.compile(r"\btodos\b", re.IGNORECASE)
_TASK_TOOLS = ("TaskCreate", "TaskUpdate")
_POLLING_KEYS = ("session_id", "cell_id")
_TASK_NUMBER = re.compile(r"#(\d+)")
_CLOSED_TASK_STATES = ("completed", "deleted")
_AGENT_REPORT = re.compile(r"<task_type>\w*(?:agent|workflow)")
_INSTRUCTION_FILE = re.compile(
    r"(?:^|[/\s\"'])(?:(?:AGENTS|CLAUDE|GEMINI|QWEN|SKILL|MEMORY|CONVENTIONS)(?:\.\w+)?\.md|\.\w+rules"
    r"|[\w.-]*instructions\.md|\.[\w-]+/(?:rules|steering|plans|(?:\S+/)?memory)/\S+\.mdc?)(?![\w.-])"
)
_USER_MENTION = re.compile(r"\b(?:[Tt]he user|User)\b")
_USER_MENTION_RANGE = 120
# What the user types while a tool runs, and a project's instructions, can be anywhere in a result.
_CLIENT_MESSAGE = re.compile(r"^<(system-reminder|feedback|user_message)>((?s:.*?))(?:</\1>|\Z)", re.MULTILINE)
_ROUTINE_REMINDER = re.compile(
    r"tokens? (?:left|remaining|usage)|total_tokens|malware|tools? ha(?:s|ve)n't been used|but the contents are empty"
    r"|shorter than the provided offset",
    re.IGNORECASE,
)
_MAX_ROUTINE_REMINDER_LENGTH = 1000
_UNCHANGED_NOTICE = re.compile(r"\b[Ff]ile (?:is |has |.{1,200} )?(?:unchanged|not changed) since\b")
_MAX_NOTICE_LENGTH = 400
_FILE_NAME = re.compile(r"[\w.@+-]*\w")


@dataclass(eq=False)
class ToolCall:
    """One call in a history, with its results."""

    index: int
    block: Block
    result_indexes: list[int] = field(default_factory=list)
    results: list[Block] = field(default_factory=list)

    @cached_property
    def info(self) -> CallInfo:
        return classify_call_or_script(self.block.name, self.block.arguments)

    @cached_property
    def outputs(self) -> list[UnwrappedOutput]:
        return [unwrap_output(text) for result in self.results for text in result.texts]

    @property
    def block_indexes(self) -> list[int]:
        return [self.index, *self.result_indexes]

    @property
    def is_error(self) -> bool:
        return any(result.is_error for result in self.results)

    @property
    def read_paths(self) -> list[str]:
        """The files whose content the call returned."""
        if self.info.edited_paths or self.is_error or not self.info.output_type.has_file_content:
            return []
        return self.info.output_type.files

    @property
    def is_poll(self) -> bool:
        """The call only waits for more output of a running process or script."""
        return not self.info.command and any(key in self.info.arguments for key in _POLLING_KEYS)

    @property
    def is_bookkeeping(self) -> bool:
        """The call only maintains the agent's to-do list."""
        return self.block.name in _TASK_TOOLS or bool(_TODO_LIST_TOOL.search(self.info.tool))


def mask_tool_call(call: ToolCall) -> ToolCall:
    """Return a copy of `call` with the credentials in its arguments and results masked."""
    results = [
        replace(result, texts=tuple(map(mask_credentials, result.texts)), header=mask_credentials(result.header))
        for result in call.results
    ]
    return replace(call, block=replace(call.block, arguments=mask_json_strings(call.block.arguments)), results=results)


def pair_tool_calls(blocks: Sequence[Block], start: int, end: int) -> list[ToolCall] | None:
    """Return the calls from `start` to before `end`, or None if a call has no result or a result has no call."""
    calls: list[ToolCall] = []
    open_calls: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
    answered_calls: dict[str, ToolCall] = {}
    for index in range(start, end):
        block = blocks[index]
        if block.kind is BlockKind.CALL and not block.is_programmatic:
            calls.append(ToolCall(index, block))
            open_calls[block.call_id].append(calls[-1])
        elif block.kind is BlockKind.RESULT:
            # The later parts of a script's output belong to the call that its first part answered.
            if open_calls[block.call_id] and not block.script_part[0]:
                answered_calls[block.call_id] = open_calls[block.call_id].popleft()
            call = answered_calls.get(block.call_id)
            if call is None:
                return None
            call.result_indexes.append(index)
            call.results.append(block)
    return None if any(open_calls.values()) else calls


def find_pinned_calls(calls: Sequence[ToolCall], skip_tools: Sequence[str]) -> set[ToolCall]:
    """Return the calls that no compaction may remove."""
    skipped_names = {name.lower() for name in skip_tools}
    pinned = {call for call in calls if call.info.tool.lower() in skipped_names or _is_pinned_call(call)}
    todo_lists = [call for call in calls if _TODO_LIST_TOOL.search(call.info.tool) and not call.is_error]
    return pinned.union(todo_lists[-1:], _find_open_task_calls(calls))


def select_recent_calls(
    history: History, token_counts: dict[ToolCall, float], keep_tokens: float, keep_recent: int
) -> set[ToolCall]:
    """Return the calls to keep within `keep_tokens`: the latest read of each file in use, then the newest calls.

    `token_counts` has the size of each removable call, oldest first. The last `keep_recent` are kept in any case.
    """
    newest_first = list(reversed(token_counts))
    retained = set(newest_first[:keep_recent])
    remaining_tokens = keep_tokens - sum(token_counts[call] for call in retained)
    reserved_tokens = remaining_tokens / 2
    for call in _find_active_reads(history, newest_first):
        if call not in retained and remaining_tokens - token_counts[call] >= reserved_tokens:
            retained.add(call)
            remaining_tokens -= token_counts[call]
    for call in newest_first:
        if call in retained or call.is_bookkeeping:
            continue
        if token_counts[call] > remaining_tokens:
            break
        retained.add(call)
        remaining_tokens -= token_counts[call]
    return retained


def get_recent_turns_start(turn_starts: Sequence[int]) -> int:
    """Return the index at which the last two completed turns start."""
    return turn_starts[-3] if len(turn_starts) >= 3 else 0


def list_latest_messages(blocks: Sequence[Block], turn_starts: Sequence[int]) -> list[Block]:
    """Return the prompts and assistant texts from the last completed turn's answer on, except instructions."""
    return [
        block
        for block in blocks[max(0, turn_starts[-1] - 1) :]
        if block.kind in (BlockKind.PROMPT, BlockKind.ASSISTANT_TEXT) and not block.is_instruction
    ]


def is_unchanged_notice(result: Block) -> bool:
    """Return True if the client answered a read by saying that the file has not changed since an earlier one."""
    if len(result.texts) != 1 or not _UNCHANGED_NOTICE.search(result.texts[0], 0, _MAX_NOTICE_LENGTH):
        return False
    body = unwrap_output(result.texts[0]).body.strip()
    return len(body) <= _MAX_NOTICE_LENGTH and "\n" not in body and not body[:1].isdigit()


def _is_pinned_call(call: ToolCall) -> bool:
    info = call.info
    tools = [call.block.name, *(step.tool for step in info.script.steps)] if info.script else [info.tool]
    if info.has_skip_comment or any(map(_PINNED_TOOL.search, tools)):
        return True
    if info.tool == "sql" and _TODO_QUERY.search(str(info.arguments.get("query"))):
        return True
    if any(result.has_opaque_content for result in call.results):
        return True
    return _is_instruction_read(call) or _has_client_message(call)


def _is_instruction_read(call: ToolCall) -> bool:
    info = call.info
    if info.edited_paths or call.is_error or not info.output_type.has_file_content:
        return False
    # A script can compute its arguments, so its source is searched too.
    source = call.block.arguments.get("input") if info.script and not info.output_type.files else ""
    paths = "\n".join([*info.output_type.files, str(source)]).replace("\\", "/")
    return bool(_INSTRUCTION_FILE.search(paths))


def _has_client_message(call: ToolCall) -> bool:
    """Return True if a result holds the user's words, instructions or a subagent's report."""
    for text in (text for result in call.results for text in result.texts):
        if extract_refusal_message(text) or _AGENT_REPORT.search(text, 0, _MAX_NOTICE_LENGTH):
            return True
        if "<system-reminder>" in text or "<feedback>" in text or "<user_message>" in text:
            messages = (match[2] for match in _CLIENT_MESSAGE.finditer(text))
            if not all(map(_is_routine_reminder, messages)):
                return True
    # A refused call is answered with the user's reason, in a sentence about the user.
    first_lines = (output.body[:_USER_MENTION_RANGE].partition("\n")[0] for output in call.outputs)
    return any(_USER_MENTION.search(line) for line in first_lines if not line.lstrip()[:1].isdigit())


def _is_routine_reminder(text: str) -> bool:
    is_user_message = "user sent" in text or "Contents of" in text
    return len(text) <= _MAX_ROUTINE_REMINDER_LENGTH and not is_user_message and bool(_ROUTINE_REMINDER.search(text))


def _find_open_task_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Return the calls that made or changed a task that is still open. Together they are the to-do list."""
    calls_by_task: defaultdict[str, list[ToolCall]] = defaultdict(list)
    for call in calls:
        if call.block.name not in _TASK_TOOLS or call.is_error:
            continue
        match = _TASK_NUMBER.search(call.outputs[0].body) if call.outputs else None
        task_id = str(call.block.arguments.get("taskId") or (match[1] if match else call.index))
        calls_by_task[task_id].append(call)
        if call.block.arguments.get("status") in _CLOSED_TASK_STATES:
            del calls_by_task[task_id]
    return [call for task_calls in calls_by_task.values() for call in task_calls]


def _find_active_reads(history: History, newest_first: Sequence[ToolCall]) -> list[ToolCall]:
    """Return the latest read of each file that the last two turns edited, or that the latest messages name."""
    turn_starts = history.find_turn_starts()
    recent_start = get_recent_turns_start(turn_starts)
    recent_calls = (call for call in newest_first if call.index >= recent_start)
    names = {get_base_name(path) for call in recent_calls for path in call.info.edited_paths}
    for block in list_latest_messages(history.blocks, turn_starts):
        names.update(_FILE_NAME.findall(block.texts[0]))
    latest_reads: dict[str, ToolCall] = {}
    for call in newest_first:
        for path in call.read_paths:
            if get_base_name(path) in names and not is_unchanged_notice(call.results[0]):
                latest_reads.setdefault(path, call)
    return list(latest_reads.values())
