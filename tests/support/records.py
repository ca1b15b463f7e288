"""Builds requests and records for the tests of the statistics views."""

import itertools

from squeezr_addons.accounting.models import CacheMiss, Origin, Record, Saving
from squeezr_addons.protocols.models import Usage
from tests.support.chat import make_source_lines, make_tool, number_lines
from tests.support.model import make_tool_call

IDLE_MISS = CacheMiss("idle expiry", 14_000, 0.25, "idle for 12 min")
_call_counter = itertools.count()


def build_read_request(*first_lines, model="claude-sonnet-4-6", name="Read"):
    """Return the request of a new conversation whose last message is a compressible file read."""
    call_id = f"toolu_{next(_call_counter)}"
    text = number_lines([*first_lines, *make_source_lines(120)])
    messages = [
        {"role": "user", "content": f"Read it for {call_id}."},
        *_build_read_messages(call_id, name, "/a.py", text),
    ]
    return {"model": model, "tools": [make_tool(name)], "messages": messages}


def extend_read_request(request, word):
    """Return `request` with one more file read, whose first line is `word`."""
    call_id = f"toolu_{next(_call_counter)}"
    text = number_lines([word, *make_source_lines(120, word)])
    return request | {"messages": request["messages"] + _build_read_messages(call_id, "Read", f"/{word}.py", text)}


def _build_read_messages(call_id, name, path, text):
    return [
        {"role": "assistant", "content": [make_tool_call(call_id, name, file_path=path)]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]},
    ]


def build_record(timestamp, saved=25_000, usd=0.5, name="claude-sonnet-4-6", **fields):
    """Return the record of a call that sent 75,000 tokens for $1.50. `name` is its client, project, model and tool."""
    record = Record(
        "call", timestamp, Origin(name, f"/projects/{name}"), model=name, usd=1.5, tokens_after=75_000, **fields
    )
    record.usage = Usage(0, 60_000, 15_000)
    record.context = {name: 75_000}
    record.by_technique = {"pointers": Saving(saved, usd)}
    record.by_tool = {name: Saving(saved, usd)}
    return record
