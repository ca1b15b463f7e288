"""Examples for Zest's retention model: at each turn start, which old calls did the agent go on to need?

A *need* is a name that the agent typed, or a line that its edit quoted, which only removable calls had.
"""

from dataclasses import dataclass

from squeezr_addons.compression.zest import select_names, split_words
from squeezr_addons.conversation.call_usage import count_characters
from squeezr_addons.conversation.compaction import retention, scoring
from squeezr_addons.conversation.compaction.index import IndexWriter
from squeezr_addons.conversation.models import History
from squeezr_addons.protocols.models import BlockKind

HORIZON_RESPONSES = 100
MIN_FOLLOWING_RESPONSES = 10
MIN_REMOVABLE_TOKENS = 40_000
MIN_POINT_DISTANCE_BLOCKS = 40
TOKENS_PER_CHARACTER = 0.35
MIN_QUOTED_LINE_LENGTH = 12


@dataclass
class CompactionPoint:
    history: History
    token_counts: dict
    """The size of each removable call, oldest first."""
    rows: list
    needs: list
    """For each later response, one set for each of its needs: the removable calls that meet it."""

    def list_labels(self):
        """Return for each call whether it is the newest one that meets some need."""
        needed = {max(calls, key=lambda call: call.index) for needs in self.needs for calls in needs}
        return [call in needed for call in self.token_counts]

    def list_fetches(self, retained):
        """Return for each response with a miss the calls that it fetches. A fetched call stays available."""
        available = set(retained)
        fetches = []
        for needs in self.needs:
            fetched = []
            for calls in needs:
                if available.isdisjoint(calls):
                    fetched.append(max(calls, key=lambda call: call.index))
                    available.add(fetched[-1])
            if fetched:
                fetches.append(fetched)
        return fetches


def build_history(blocks):
    return History(blocks, [], [], [None] * len(blocks), 0, 0, [], {})


def get_block_text(block):
    return scoring.get_input_text(block) if block.kind is BlockKind.CALL else "\n".join(block.texts)


def list_compaction_points(blocks):
    """Return the turn starts of one session at which a compaction could remove something."""
    whole_history = build_history(blocks)
    responses = whole_history.find_response_ranges()
    points = []
    last_end = 0
    for end in whole_history.find_turn_starts():
        following = [(start, stop) for start, stop in responses if start > end][:HORIZON_RESPONSES]
        if len(following) < MIN_FOLLOWING_RESPONSES or end - last_end < MIN_POINT_DISTANCE_BLOCKS:
            continue
        calls = retention.pair_tool_calls(blocks, 0, end) or []
        pinned = retention.find_pinned_calls(calls, ())
        token_counts = {
            call: TOKENS_PER_CHARACTER * sum(count_characters(blocks[index], None) for index in call.block_indexes)
            for call in calls
            if call not in pinned
        }
        if sum(token_counts.values()) >= MIN_REMOVABLE_TOKENS:
            history = build_history(blocks[: following[0][0]])
            rows = scoring.compute_features(history, token_counts)
            needs = find_needed_calls(blocks, list(token_counts), following)
            points.append(CompactionPoint(history, token_counts, rows, needs))
            last_end = end
    return points


def find_needed_calls(blocks, calls, responses):
    texts = {call: "\n".join(get_block_text(blocks[index]) for index in call.block_indexes) for call in calls}
    words = {call: split_words(text) for call, text in texts.items()}
    removed_indexes = {index for call in calls for index in call.block_indexes}
    visible_text = IndexWriter(calls).write_index(calls, {}).body
    visible_words = split_words(visible_text)
    position = 0
    needs_by_response = []
    for start, end in responses:
        new_text = "\n".join(get_block_text(blocks[i]) for i in range(position, start) if i not in removed_indexes)
        visible_text += f"\n{new_text}"
        visible_words |= split_words(new_text)
        position = start
        names = select_names(split_words("\n".join(map(get_block_text, blocks[start:end]))) - visible_words)
        needs = [{call for call in calls if name in words[call]} for name in sorted(names)]
        for line in list_quoted_lines(blocks[start:end]):
            if line not in visible_text:
                needs.append({call for call in calls if line in texts[call]})
        needs_by_response.append([holders for holders in needs if holders])
    return needs_by_response


def list_quoted_lines(response):
    """Return the lines that the edits in `response` must quote exactly."""
    lines = []
    for block in response:
        if block.kind is BlockKind.CALL:
            info = retention.ToolCall(0, block).info
            lines += str(info.arguments.get("old_string") or info.arguments.get("oldString") or "").split("\n")
            if info.written_label.startswith("patch"):
                lines += [line[1:] for line in info.written_text.split("\n") if line[:1] in (" ", "-")]
    return [line for line in dict.fromkeys(lines) if len(line.strip()) >= MIN_QUOTED_LINE_LENGTH]
