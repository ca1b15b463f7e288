"""Properties that hold under any order of turns, pauses, forks, restarts and mode changes."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from squeezr_addons.conversation.compaction import trigger
from tests.support.chat import make_source_lines, number_lines
from tests.support.compaction import CompactingChat, assert_valid_request, get_indexes, make_compaction_policy
from tests.support.model import get_result_texts, is_extension_of, make_text_block

STEPS = st.one_of(
    st.tuples(st.sampled_from(["read", "read", "read", "prompt", "prompt", "aside", "fork"]), st.integers(0, 5)),
    st.tuples(st.just("pause"), st.sampled_from([60, 600, 7200])),
    st.tuples(st.just("restart"), st.none()),
    st.tuples(st.just("mode"), st.sampled_from(["lossless", "soft", "normal", "bypass"])),
)


def make_small_policy(mode="normal"):
    options = {"bypass": True} if mode == "bypass" else {"mode": mode}
    return make_compaction_policy(keep_tokens=1200, keep_recent=1, ttl="auto", **options)


def run_step(chat, step, value, user_texts):
    user_text = f"user text {len(chat.messages)} {len(user_texts)}"
    if step == "read":
        lines = make_source_lines(50, f"file{value}")
        chat.add_tool_call("Read", {"file_path": f"/src/copy{len(chat.messages)}.py"}, number_lines(lines))
        shown = "\n".join(get_result_texts(chat.send_request()))
        assert all(line in shown for line in lines)
    elif step == "prompt":
        chat.add_user_turn(user_text)
    elif step == "aside":
        chat.add_tool_call("Bash", {"command": "true"}, "ok")
        chat.messages[-1]["content"].append(make_text_block(user_text))
    elif step == "pause":
        chat.clock.now += value
    elif step == "restart":
        chat.restart_engine()
    elif step == "mode":
        chat.policy = make_small_policy(value)
    if step in ("prompt", "aside"):
        user_texts.append(user_text)


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=15, max_size=40), st.booleans())
def test_requests_are_valid_keep_the_users_words_and_change_only_at_a_compaction(steps, has_thinking):
    with tempfile.TemporaryDirectory() as home, patch.object(trigger, "MIN_REMOVABLE_TOKENS", 1000):
        chat = CompactingChat(Path(home), thinking=has_thinking)
        chat.policy = make_small_policy()
        user_texts = []
        previous = None
        # The last steps make sure that every example has a compaction.
        last_steps = [("mode", "normal"), *(("read", number) for number in range(6, 10)), ("pause", 0), ("prompt", 0)]
        for step, value in [*steps, *last_steps, ("pause", 7200), ("prompt", 0)]:
            if step == "fork":
                chat = chat.fork_conversation(max(1, len(chat.messages) - 2 * value))
                user_texts = [text for text in user_texts if f'"{text}"' in json.dumps(chat.messages)]
                previous = None
            compaction_count = len(chat.turn.history.compaction_anchors) if previous else 0
            run_step(chat, step, value, user_texts)
            for request in chat.sent:
                assert_valid_request(request)
                if previous and not is_extension_of(request, previous):
                    assert len(chat.turn.history.compaction_anchors) > compaction_count
                    assert get_indexes(request)[: len(get_indexes(previous))] == get_indexes(previous)
                previous = request
            chat.sent = []
        final_text = json.dumps(chat.send_request())
        assert all(f'"{text}"' in final_text for text in user_texts)
        assert chat.turn.history.compaction
