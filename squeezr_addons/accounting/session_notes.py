"""Describes a project's recent activity without a model call: its last conversation, and where it wastes tokens."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from squeezr_addons.accounting.models import Record
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.compression.markers import format_count
from squeezr_addons.compression.secrets import mask_credentials
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.conversation.models import decode_struct, encode_struct
from squeezr_addons.protocols.models import Block, BlockKind, Request
from squeezr_addons.store.store import Store
from squeezr_addons.system import iter_project_directories

_EDIT_TOOL_NAME = re.compile(r"edit|write|patch|replace", re.IGNORECASE)
_WORKING_DIRECTORY = re.compile(r"(?:orking directory: |<cwd>|working in the directory: )([^\n<]{1,300})")
_BACK_REFERENCE_SOURCE = re.compile(
    r"^\[squeezr: .*? the (?:earlier|\d+[a-z]{2}) (.+?)(?:, then |, as |; id )", re.MULTILINE
)
_CLIENT_TEXT_PREFIXES = ("<", "[", "# AGENTS.md", "Base directory for this skill", "Caveat:")
_MAX_EDITED_PATHS = 6
_MAX_TASK_LENGTH = 140
_MAX_PROMPT_LENGTH = 180
_MAX_RESPONSE_LENGTH = 260
_MAX_LINE_LENGTH = 100
_MAX_SEARCHED_BLOCKS = 8
_MAX_ANALYZED_RECORDS = 500
_MAX_LISTED_NAMES = 5
_LARGE_SAVING_TOKENS = 5000


class SessionNote(Struct, frozen=True, omit_defaults=True):
    """The state of a project's last conversation, updated with each call."""

    task: str = ""
    """The first prompt."""
    prompt: str = ""
    response: str = msgspec.field(default="", name="reply")
    edited_paths: tuple[str, ...] = msgspec.field(default=(), name="edited")
    failure: str = ""
    """The start of the last tool result, if that was an error."""
    timestamp: float = msgspec.field(default=0.0, name="at")

    def apply_blocks(self, blocks: Sequence[Block]) -> "SessionNote":
        """Return the note as it is after `blocks`."""
        note = self
        for block in blocks:
            if is_user_prompt(block):
                task = note.task or _truncate_text(block.texts[0], _MAX_TASK_LENGTH)
                note = replace(note, task=task, prompt=_truncate_text(block.texts[0], _MAX_PROMPT_LENGTH), response="")
            elif block.kind is BlockKind.ASSISTANT_TEXT and block.texts:
                note = replace(note, response=_truncate_text(block.texts[0], _MAX_RESPONSE_LENGTH))
            elif block.kind is BlockKind.RESULT and block.is_error:
                note = replace(note, failure=_truncate_text("".join(block.texts[:1]), _MAX_LINE_LENGTH))
            elif block.kind is BlockKind.RESULT and note.failure:
                note = replace(note, failure="")
            elif block.kind is BlockKind.CALL and _EDIT_TOOL_NAME.search(block.name):
                call = classify_call(block.name, block.arguments)
                new_paths = [path[-_MAX_LINE_LENGTH:] for path in call.edited_paths]
                unique_paths = tuple(dict.fromkeys([*new_paths, *note.edited_paths]))
                note = replace(note, edited_paths=unique_paths[:_MAX_EDITED_PATHS])
        return note


def is_user_prompt(block: Block) -> bool:
    """Return True if the user wrote `block`. Clients add reminders and questions of their own, in tags or brackets."""
    if block.kind is not BlockKind.PROMPT or block.is_instruction or not block.texts:
        return False
    prefix = block.texts[0][:_MAX_LINE_LENGTH].lstrip()
    return bool(prefix) and not prefix.startswith(_CLIENT_TEXT_PREFIXES)


def parse_working_directory(request: Request) -> str:
    """Return the working directory stated in the prompt, or "". It labels requests whose route has no project.

    Unlike `Client.find_working_directory`, which selects a config file, this accepts any client and any path.
    """
    system_blocks = [block for block in request.preamble if block.kind is BlockKind.SYSTEM]
    prompts = [block for block in request.blocks[:_MAX_SEARCHED_BLOCKS] if block.kind is BlockKind.PROMPT]
    for block in system_blocks + prompts:
        for text in block.texts:
            match = _WORKING_DIRECTORY.search(text)
            if match:
                return match[1].strip()
    return ""


def save_session_note(store: Store, project: str, note: SessionNote) -> None:
    store.notes.put_note(_encode_project_key(project), encode_struct(note))


def describe_last_session(store: Store, directory: Path) -> str | None:
    """Return the formatted note of `directory` or its nearest parent that has one, up to the repository root."""
    for project in iter_project_directories(directory):
        body = store.notes.get_note(_encode_project_key(str(project)))
        if body:
            return _format_note(decode_struct(body, SessionNote), project, store.clock())
    return None


def describe_waste_patterns(store: Store, project: str) -> list[str]:
    """Return one sentence for each pattern that wastes tokens in the recent calls of `project`.

    The sentences name files and commands, so other projects are excluded.
    """
    statistics = UsageStatistics(store)
    recent_records = statistics.list_recent_records(_MAX_ANALYZED_RECORDS)
    records = [record for record in recent_records if record.origin.project == project]
    changes = [change for record in records if record.prefix_hashes for change in statistics.list_new_changes(record)]
    sentences = []

    repeat_counts = Counter(source for change in changes for source in set(_BACK_REFERENCE_SOURCE.findall(change.sent)))
    for source, count in repeat_counts.most_common(_MAX_LISTED_NAMES):
        sentences.append(f"Repeated {format_count(count, 'time')}: the {source}.")

    large_counts = Counter(change.tool for change in changes if sum(change.saved.values()) >= _LARGE_SAVING_TOKENS)
    for tool, count in large_counts.most_common(_MAX_LISTED_NAMES):
        results = format_count(count, f"{tool} result")
        sentences.append(f"{results} had over {_LARGE_SAVING_TOKENS:,} tokens to spare; narrower calls would help.")

    expand_count = sum(record.expand_count for record in records)
    if expand_count:
        times = format_count(expand_count, "time")
        sentences.append(f"Left-out text was fetched again {times}; a milder mode leaves less out.")
    return sentences + _describe_cache_misses(records)


def _describe_cache_misses(records: list[Record]) -> list[str]:
    misses = [record.miss for record in records if record.miss]
    sentences = []
    for reason, count in Counter(miss.reason for miss in misses).most_common():
        times = format_count(count, "time")
        tokens = sum(miss.tokens for miss in misses if miss.reason == reason)
        sentences.append(f"The prompt cache was missed {times} ({reason}), and {tokens:,} tokens were paid for again.")
    return sentences


def _format_note(note: SessionNote, project: Path, now: float) -> str:
    is_first_prompt = note.prompt.startswith(note.task.removesuffix("…"))
    relative_paths = [path.removeprefix(f"{project}{os.sep}") for path in note.edited_paths]
    sections = {
        "Began with": "" if is_first_prompt else note.task,
        "Last request": note.prompt,
        "Last response": note.response,
        "Edited, latest first": ", ".join(relative_paths),
        "The last tool call failed": note.failure,
    }
    lines = [f"Last conversation in {project.name or project}, {_format_age(now - note.timestamp)} ago."]
    lines += [f"{label}: {text}" for label, text in sections.items() if text]
    return "\n".join(lines)


def _format_age(seconds: float) -> str:
    minutes = max(0, int(seconds) // 60)
    hours = minutes // 60
    if hours < 2:
        return f"{minutes} min"
    if hours < 48:
        return f"{hours} hours"
    return f"{hours // 24} days"


def _truncate_text(text: str, max_length: int) -> str:
    """Return the start of `text` as one line, with an ellipsis after `max_length` characters."""
    # A credential that is cut first is no longer detected.
    masked_text = mask_credentials(text[: 2 * max_length + 2000])
    line = " ".join(masked_text[: 2 * max_length].split())
    if len(line) <= max_length:
        return line
    return line[:max_length] + "…"


def _encode_project_key(project: str) -> bytes:
    return project.encode("utf-8", "surrogatepass")
