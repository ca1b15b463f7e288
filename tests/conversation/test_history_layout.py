from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.conversation import history_layout
from squeezr_addons.conversation.history_layout import HistoryLayout, LayoutCache
from squeezr_addons.protocols.models import Block, BlockKind

BLOCKS = st.builds(
    Block,
    kind=st.sampled_from([BlockKind.THINKING, BlockKind.CALL, BlockKind.RESULT]),
    identity=st.sampled_from([b"a", b"b"]),
    is_from_model=st.booleans(),
)


@given(st.lists(st.tuples(st.integers(0, 4), st.lists(BLOCKS, min_size=3, max_size=10)), min_size=3, max_size=8))
def test_cached_layout_equals_new_layout(edits):
    cache = LayoutCache()
    blocks = []
    for removed_count, new_blocks in edits:
        blocks = blocks[: len(blocks) - removed_count] + new_blocks
        layout = cache.compute_layout(blocks)
        assert layout == HistoryLayout().add_blocks(blocks)
        layout.prefix_hashes.clear()


def test_only_latest_blocks_are_hashed_again(monkeypatch):
    blocks = [Block(BlockKind.OTHER, b"%d" % index, is_from_model=index % 2 == 1) for index in range(101)]
    cache = LayoutCache()
    cache.compute_layout(blocks[:-2])
    hashed_inputs = []
    monkeypatch.setattr(history_layout, "xxh3_128_digest", lambda data: hashed_inputs.append(data) or b"")
    cache.compute_layout(blocks)
    assert len(hashed_inputs) == 6
