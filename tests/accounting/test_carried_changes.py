"""Listing the rewrites that a request inherits from earlier requests."""

from squeezr_addons.accounting.usage_store import UsageStatistics
from tests.support.chat import make_source_lines, number_lines
from tests.support.metered import MeteredChat
from tests.support.model import get_result_texts, make_text_block, make_tool_call


def list_sent_texts(chat):
    """Return the sent texts of the last request's new rewrites, and those of its inherited ones."""
    statistics = UsageStatistics(chat.store)
    carried, _ = statistics.list_carried_changes(chat.record, slice(None))
    return [
        sorted(change.sent for change in changes) for changes in (statistics.list_new_changes(chat.record), carried)
    ]


def test_block_is_listed_once_as_sent_across_restart(home):
    chat = MeteredChat(home)
    chat.read_files("alpha", "beta")
    chat.restart_engine()
    chat.run_small_calls()
    assert list_sent_texts(chat) == [[], sorted(get_result_texts(chat.sent[-1])[:2])]
    assert [
        change.label for change in UsageStatistics(chat.store).list_carried_changes(chat.record, slice(None))[0]
    ] == ["/src/beta.py", "/src/alpha.py"]


def test_all_parallel_results_are_listed_with_their_unchanged_parts():
    chat = MeteredChat()
    chat.add_response(*(make_tool_call(f"call_{n}", "Read", file_path=f"/{n}.py") for n in range(60)))
    results = []
    for number in range(60):
        texts = [number_lines(make_source_lines(120, f"name{number}")), "second part"]
        results.append(
            {"type": "tool_result", "tool_use_id": f"call_{number}", "content": list(map(make_text_block, texts))}
        )
    chat.messages.append({"role": "user", "content": results})
    chat.run_small_calls(1)
    changes = UsageStatistics(chat.store).list_new_changes(chat.record)
    assert len(changes) == chat.record.rewrite_count == 60
    assert changes[-1].received == "\n".join(texts)
