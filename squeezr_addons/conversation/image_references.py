"""Replaces an image in a new tool result by a back-reference to an identical earlier one."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from squeezr_addons.compression.markers import IMAGE_MARKER, format_count, format_marker
from squeezr_addons.conversation import expand
from squeezr_addons.conversation.line_index import IndexedBlock, LineIndex, format_image_note
from squeezr_addons.conversation.models import Rewrite
from squeezr_addons.protocols.models import Block, BlockKind

# Providers bill an image by its pixels, which are not decoded here. An image with a base64 URL of
# _MIN_IMAGE_LENGTH characters costs at least _MIN_IMAGE_TOKENS.
_MIN_IMAGE_LENGTH = 20_000
_MIN_IMAGE_TOKENS = 200


def add_image_references(
    rewrite: Rewrite | None, result: Block, tool: str, line_index: LineIndex, compute_id: Callable[[str], str]
) -> tuple[Rewrite | None, dict[str, str]]:
    """Return `rewrite` with back-references for the repeated images of `result`, and those images' originals by id."""
    if not result.images:
        return rewrite, {}
    visible_blocks = line_index.blocks[line_index.context_start :]
    earlier_results = [indexed for indexed in visible_blocks if indexed.block.kind is BlockKind.RESULT]
    if _has_trailing_image_reference(earlier_results):
        return rewrite, {}  # the model may be repeating the call because the back-reference was insufficient

    source_by_note = {source.note: (source, indexed) for indexed in earlier_results for source in indexed.sources}
    replacements = [""] * len(result.images)
    targets = set()
    originals = {}
    for index, image in enumerate(result.images):
        note = format_image_note(image)
        if len(image.url) < _MIN_IMAGE_LENGTH or note not in source_by_note:
            continue
        source, earlier_result = source_by_note[note]
        if len(earlier_result.block.images) != 1:
            continue
        original = IMAGE_MARKER + image.url
        original_id = compute_id(original)
        originals[original_id] = original
        size_kb = len(image.url) * 3 // 4000
        position = _describe_image_position(earlier_result, earlier_results)
        description = f"the same {size_kb} KB image as in the earlier {source.label}{position}"
        replacements[index] = format_marker(description, original_id)
        targets.add(source.fingerprint)
    if not targets:
        return rewrite, {}

    rewrite = rewrite or Rewrite(result.texts, tool=tool)
    saved_count = _MIN_IMAGE_TOKENS * sum(map(bool, replacements))
    rewrite = replace(
        rewrite,
        images=tuple(replacements),
        original_ids=(*rewrite.original_ids, *originals),
        targets=tuple(sorted({*rewrite.targets, *targets})),
        tokens_before=rewrite.tokens_before + saved_count,
        saved_tokens=dict(Counter(rewrite.saved_tokens) + Counter(images=saved_count)),
    )
    return rewrite, originals


def _has_trailing_image_reference(results: list[IndexedBlock]) -> bool:
    """Return True if the last of `results`, other than those of expand calls, has a back-reference to an image."""
    for result in reversed(results):
        if not (result.call and expand.is_expand_call(result.call)):
            return result.rewrite is not None and any(result.rewrite.images)
    return False


def _describe_image_position(target: IndexedBlock, results: list[IndexedBlock]) -> str:
    """Return a phrase that locates `target` among `results`. The label is not enough, as all screenshots share one."""
    later_count = sum(bool(result.block.images) for result in results[results.index(target) + 1 :])
    if not later_count:
        return ", the last one with an image"
    return f", with {format_count(later_count, 'other image result')} since"
