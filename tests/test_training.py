"""The labels from which Zest's models are trained."""

import json

from squeezr_addons.protocols import anthropic
from tests.support.compaction import CompactingChat
from training.lines import label_lines
from training.retention import list_compaction_points


def test_call_is_labelled_as_needed_if_the_agent_later_types_a_name_that_only_it_showed():
    chat = CompactingChat(thinking=False)
    chat.add_reads(20, line_count=150)
    chat.add_user_turn()
    for number in range(12):
        chat.add_tool_call("Bash", {"command": "grep -r module3_17 ." if number == 5 else "true"}, "ok")
    [point] = list_compaction_points(anthropic.parse_request(json.dumps(chat.build_request()).encode()).blocks)
    calls = list(point.token_counts)
    assert point.list_labels() == [number == 3 for number in range(20)]
    assert point.list_fetches(retained=[]) == [[calls[3]]]
    assert point.list_fetches(retained=[calls[3]]) == []


def test_line_is_labelled_as_used_if_it_is_quoted_or_has_a_rare_name_that_is_new():
    lines = ["built cart_total", "built vat_rate", "the disk is nearly full", "idle", *["polled job_queue"] * 4]
    labels = label_lines(lines, "Check vat_rate.", "cart_total, vat_rate, job_queue, idle: the disk is nearly full")
    assert labels == [True, False, True, False, *[False] * 4]
