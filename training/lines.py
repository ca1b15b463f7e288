"""Examples for Zest's line model: which lines of a long command output did the agent go on to use?

A line is *used* if one of the next responses quotes it, or has one of its rare names, and neither the agent nor the
user had written that line or name before.
"""

from collections import Counter
from dataclasses import dataclass

from squeezr_addons.compression import text_scan, zest_lines
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.zest import select_names, split_words
from squeezr_addons.conversation.compaction.retention import pair_tool_calls
from squeezr_addons.conversation.heuristics import RecentActivity
from squeezr_addons.conversation.line_index import IndexedBlock
from squeezr_addons.protocols.models import BlockKind
from training.retention import build_history, get_block_text

HORIZON_RESPONSES = 10
MIN_OUTPUT_LENGTH = 2000
MIN_OUTPUT_LINES = 30
MIN_QUOTED_LINE_LENGTH = 20
BUDGET_SHARE = 0.25


@dataclass
class CommandOutput:
    lines: list
    context: RuleContext
    labels: list
    """For each line, whether the agent used it."""
    features: dict

    def list_rows(self):
        return list(zip(*self.features.values(), strict=True))

    def count_kept_lines(self, model):
        """Return for each method the number of used lines that it keeps in BUDGET_SHARE of the output's tokens."""
        token_counts = [text_scan.count_tokens(line) + 1 for line in self.lines]
        ends_first = sorted(range(len(self.lines)), key=lambda index: min(index, len(self.lines) - 1 - index))
        bm25_scores = text_scan.score_chunks(self.lines, self.context.query_terms)
        rankings = {
            "head and tail": ends_first,
            "BM25": sorted(ends_first, key=lambda index: -bm25_scores[index]),
            "BM25 per token": sorted(ends_first, key=lambda index: -bm25_scores[index] / token_counts[index]),
            "Zest": zest_lines.rank_lines(model.predict_probabilities(self.list_rows()), token_counts),
        }
        kept_counts = {}
        for method, ranking in rankings.items():
            indexes = zest_lines.select_within_budget(ranking, token_counts, BUDGET_SHARE * sum(token_counts))
            kept_counts[method] = sum(self.labels[index] for index in indexes)
        return kept_counts


def list_command_outputs(blocks):
    """Return the long outputs in one session that are not file content, diffs or search results."""
    responses = build_history(blocks).find_response_ranges()
    calls = pair_tool_calls(blocks, 0, responses[-1][0]) if responses else None
    call_infos = {index: call.info for call in calls or () for index in call.result_indexes}
    indexed_blocks = [IndexedBlock(block, b"", None, 0, call_infos.get(index)) for index, block in enumerate(blocks)]
    outputs = []
    for call in calls or ():
        if call.info.is_exact or call.info.edited_paths or not call.info.command:
            continue
        end = call.result_indexes[0]
        for output in call.outputs:
            lines = output.body.split("\n")
            if len(output.body) < MIN_OUTPUT_LENGTH or len(lines) < MIN_OUTPUT_LINES:
                continue
            following = [(start, stop) for start, stop in responses if start > end][:HORIZON_RESPONSES]
            later_text = "\n".join(get_block_text(block) for start, stop in following for block in blocks[start:stop])
            earlier_text = "\n".join(
                get_block_text(block) for block in blocks[:end] if block.kind is not BlockKind.RESULT
            )
            context = RecentActivity(indexed_blocks[:end]).build_rule_context(RuleContext(""), call.info)
            labels = label_lines(lines, earlier_text, later_text)
            outputs.append(CommandOutput(lines, context, labels, zest_lines.compute_features(lines, context)))
    return outputs


def label_lines(lines, earlier_text, later_text):
    """Return for each of `lines` whether `later_text` has it, or a rare name of it, that `earlier_text` lacks."""
    line_words = [split_words(line) for line in lines]
    line_counts = Counter(word for words in line_words for word in words)
    new_names = select_names(split_words(later_text) - split_words(earlier_text))
    used_names = {name for name in new_names if line_counts[name] <= zest_lines.MAX_RARE_LINE_COUNT}
    labels = []
    for line, words in zip(map(str.strip, lines), line_words, strict=True):
        is_quoted = len(line) >= MIN_QUOTED_LINE_LENGTH and line in later_text and line not in earlier_text
        labels.append(is_quoted or not used_names.isdisjoint(words))
    return labels
